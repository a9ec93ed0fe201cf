"""A pull request, as `gh` shows and changes it. The login, the host and the remote are all left to `gh`."""

import json
import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from moebench.errors import JobError
from moebench.privacy import scrub

TIMEOUT_SECONDS = 300
# Each would put colour or a question where JSON is expected.
_PLAIN = {"GH_FORCE_TTY": "", "CLICOLOR_FORCE": "0", "GH_PROMPT_DISABLED": "1", "GH_NO_UPDATE_NOTIFIER": "1"}


class GhError(JobError):
    pass


@dataclass(frozen=True)
class Comment:
    id: str
    url: str
    body: str


@dataclass(frozen=True)
class PullRequest:
    id: str
    url: str
    head: str  # its newest commit

    @classmethod
    def find(cls, folder: Path, number: int | None) -> "PullRequest":
        """Without a number, that of the folder's branch."""
        try:
            found = _view(folder, [str(number)] if number else [], "id,url,headRefOid")
        except GhError as error:
            advice = "Check `gh auth status`, and that the PR is open. `moebench post --pr N` names one."
            raise GhError(f"{error} {advice}") from None
        return cls(found["id"], found["url"], found["headRefOid"])

    def description(self) -> str:
        return str(_view(None, [self.url], "body")["body"])

    def own_comments(self) -> list[Comment]:
        """Those of the account that `gh` uses, oldest first."""
        comments = _view(None, [self.url], "comments")["comments"]
        return [Comment(each["id"], each["url"], each["body"]) for each in comments if each["viewerDidAuthor"]]

    def comment(self, body: str, images: Sequence[Path] = (), edit_last: bool = False) -> str:
        """Returns the comment's address."""
        return self._send(["comment", *["--edit-last"] * edit_last], body, images)

    def describe(self, body: str, images: Sequence[Path] = ()) -> None:
        if images:
            self._send(["edit"], body, images)
        else:  # `gh pr edit` also reads projects and teams, which many a token may not
            self._mutate("PullRequestUpdate", "UpdatePullRequest", f"input[pullRequestId]={self.id}", body)

    def rewrite(self, comment: Comment, body: str) -> None:
        self._mutate("CommentUpdate", "UpdateIssueComment", f"input[id]={comment.id}", body)

    def delete(self, comment: Comment) -> None:
        self._mutate("CommentDelete", "DeleteIssueComment", f"input[id]={comment.id}")

    def _send(self, command: list[str], body: str, images: Sequence[Path]) -> str:
        """The images share a folder, and the body refers to them by name. So no path of this machine is in it."""
        attach = [word for image in images for word in ("--attach", f"./{image.name}")]
        folder = images[0].parent if images else None
        return _gh(folder, ["pr", *command, self.url, "--body-file", "-", *attach], body).strip()

    def _mutate(self, name: str, kind: str, subject: str, body: str = "") -> None:
        field = kind[0].lower() + kind[1:]
        query = f"mutation {name}($input: {kind}Input!) {{ {field}(input: $input) {{ clientMutationId }} }}"
        fields = ["-f", f"query={query}", "-f", subject, *(["-F", "input[body]=@-"] if body else [])]
        _gh(None, ["api", "graphql", "--hostname", urlsplit(self.url).netloc, *fields], body)


def _view(folder: Path | None, selector: list[str], fields: str) -> Any:
    return json.loads(_gh(folder, ["pr", "view", *selector, "--json", fields]))


def _gh(folder: Path | None, arguments: list[str], feed: str = "") -> str:
    what = f"gh {' '.join(arguments[:2])}"
    try:
        done = subprocess.run(
            ["gh", *arguments],
            cwd=folder,
            env=os.environ | _PLAIN,
            input=feed.encode(),
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
    except FileNotFoundError:
        advice = "Install it and run `gh auth login`, or paste the text of `moebench post --dry-run`."
        raise JobError(f"posting needs GitHub's `gh` command, which is not on the PATH. {advice}") from None
    except subprocess.TimeoutExpired:
        raise GhError(f"{what} got no answer in {TIMEOUT_SECONDS} s.") from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().partition("\n\n")[0]  # what follows is its usage
        raise GhError(f"{what} failed: {scrub(' '.join(cause.split())).rstrip('.')}.")
    return done.stdout.decode()
