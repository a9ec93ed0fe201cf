"""What a repository knows of stored commits: their order, and where they can be seen."""

import re
from collections.abc import Collection
from contextlib import suppress

from moebench.sides.git import GitError, Repository

_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_REMOTE = re.compile(
    r"(?:https?://(?:[^/]*@)?(?P<site>[\w.:-]+)/|(?:ssh://)?[\w.-]+@(?P<host>[\w.-]+)(?::\d+/|[:/]))"
    r"(?P<path>[\w./~-]+?)(?:\.git)?/?"
)


class Commits(Repository):
    def in_order(self, commits: Collection[str]) -> list[str]:
        """Those that it has, parents first. Dates alone cannot tell: a rebase gives many commits the same second."""
        asked = "".join(f"{commit}\n" for commit in commits if _HASH.fullmatch(commit))
        listed = self._git("rev-list", "--date-order", "--reverse", "--ignore-missing", "--stdin", feed=asked)
        return [commit for commit in listed.split() if commit in commits]

    def descends(self, commit: str, ancestor: str) -> bool:
        return not self._git("rev-list", "--max-count=1", ancestor, f"^{commit}")

    def web_address(self) -> str | None:
        """Of `origin`, without any user or token."""
        with suppress(GitError):
            if match := _REMOTE.fullmatch(self._git("remote", "get-url", "origin").strip()):
                return f"https://{match['site'] or match['host']}/{match['path']}"
        return None
