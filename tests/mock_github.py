"""As much of GitHub as `gh` needs for one pull request, on a Unix socket. `gh` sends all its traffic there."""

import json
import re
import socketserver
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from itertools import count

URL = "https://github.com/team/kernels/pull/7"
PAGE = 100  # comments


@dataclass
class GitHub:
    body: str = ""
    head: str = "0" * 40
    permission: str = "WRITE"
    uploads_left: int = 100
    writable: bool = True
    comments: list = field(default_factory=list)
    uploads: list = field(default_factory=list)
    requests: list = field(default_factory=list)
    numbers: count = field(default_factory=count)

    def add(self, body, own=True):
        number = next(self.numbers)
        author = {"login": "me" if own else "other"}
        comment = {"id": f"IC_{number}", "url": f"{URL}#issuecomment-{number}", "body": body, "author": author}
        self.comments.append(comment | {"viewerDidAuthor": own})
        return self.comments[-1]

    @property
    def texts(self):
        return [comment["body"] for comment in self.comments]

    def answer(self, path, data):
        self.requests.append(path)
        if path.startswith("/user-attachments/assets"):
            if len(self.uploads) >= self.uploads_left:
                return 404, {"message": "Not Found"}
            self.uploads.append(data)
            return 201, {"url": f"https://github.com/user-attachments/assets/{len(self.uploads)}"}
        if path != "/graphql":
            return 404, {"message": "Not Found"}
        request = json.loads(data)
        query, variables = request["query"], request.get("variables") or {}
        if not query.lstrip().startswith("mutation"):
            return 200, self._read(query, variables)
        if not self.writable:
            return 200, {"errors": [{"message": "Resource not accessible by integration"}]}
        if len(variables["input"].get("body", "")) > 65_536:
            return 200, {"errors": [{"message": "Body is too long"}]}
        name = re.search(r"\{\s*(\w+)\(", query)[1]
        return 200, {"data": {name: self._write(name, variables["input"])}}

    def _read(self, query, variables):
        start = int(variables.get("endCursor") or 0)
        more = {"hasNextPage": start + PAGE < len(self.comments), "endCursor": str(start + PAGE)}
        comments = {"nodes": self.comments[start : start + PAGE], "pageInfo": more}
        pr = {"id": "PR_7", "number": 7, "url": URL, "state": "OPEN", "body": self.body, "comments": comments}
        pr |= {"headRefName": "faster", "baseRefName": "main", "headRefOid": self.head}
        pr |= {"repository": {"databaseId": 1, "viewerPermission": self.permission}}
        if "node(" in query:
            return {"data": {"node": {"comments": comments}}}
        if "pullRequests(" in query:
            found = {"nodes": [pr] if variables["headRefName"] == "faster" else []}
            return {"data": {"repository": {"pullRequests": found, "defaultBranchRef": {"name": "main"}}}}
        if "PullRequestProjectItems" in query:
            return {"data": {"repository": {"pullRequest": {"projectItems": {"nodes": []}}}}}
        if variables.get("pr_number") == 7:
            return {"data": {"repository": {"pullRequest": pr}}}
        return {"errors": [{"message": f"Could not resolve to a PullRequest: {variables or query}"}]}

    def _write(self, name, values):
        if name == "updatePullRequest":
            self.body = values["body"]
        elif name == "addComment":
            return {"commentEdge": {"node": {"url": self.add(values["body"])["url"]}}}
        else:
            (comment,) = (each for each in self.comments if each["id"] == values["id"])
            if name == "updateIssueComment":
                comment["body"] = values["body"]
                return {"issueComment": {"url": comment["url"]}}
            assert name == "deleteIssueComment"
            self.comments.remove(comment)
        return {}


@contextmanager
def serving(github, socket):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, reply = github.answer(self.path, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            self.send_response_only(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST

    with socketserver.ThreadingUnixStreamServer(str(socket), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield
        finally:
            server.shutdown()
