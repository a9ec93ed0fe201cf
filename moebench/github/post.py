"""Posts a report so that a later post replaces it, and nothing else."""

import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from moebench.errors import InputError
from moebench.github.gh import Comment, GhError, PullRequest
from moebench.report.blocks import Image
from moebench.report.markdown import LIMIT
from moebench.report.render import Report
from moebench.results.records import ONLY, PR

START, END = "<!-- moebench report -->", "<!-- end of moebench report -->"
_MARK = re.compile(rf"^({START}|{END})(?=[ \t\r]*$)", re.MULTILINE)
_FENCED = re.compile(r"^ {0,3}(`{3,}(?=[^`\n]*$)|~{3,}).*?^ {0,3}\1[`~]*[ \t\r]*$", re.MULTILINE | re.DOTALL)
_ROOM_FOR_LINK = 200  # gh puts an address in the place of each image's name
_LEAST_ROOM = 4_000


def marked(report: Report, room: int = LIMIT, images: Sequence[Image] = ()) -> str:
    """Without images, the report has its Mermaid chart."""
    text = report.markdown(room - _ROOM_FOR_LINK * (len(images) + 1), images)
    unmarked = _MARK.sub(r" \1", text)  # a log may quote a mark
    return f"{START}\n{unmarked}\n{END}"


def post(report: Report, pr: PullRequest, in_description: bool, say: Callable[[str], None]) -> str:
    """Returns the address of what it wrote."""
    if doubt := _other_code(report, pr):
        say(f"Note: {doubt}")
    write = _describe if in_description else _comment
    with tempfile.TemporaryDirectory(prefix="moebench-") as folder:
        images = report.images(Path(folder))
        try:
            return write(report, pr, images)
        except GhError as error:
            if not images:
                raise
            # If only some were uploaded, gh has posted all the same. The next post replaces that.
            say(f"Note: the plots could not be attached, so the report goes without them. {error}")
    return write(report, pr, [])


def _other_code(report: Report, pr: PullRequest) -> str | None:
    side = next((side for side in report.document.sides if side.name in (PR, ONLY) and side.commit), None)
    if side is None or (side.commit == pr.head and not side.dirty):
        return None
    edits = " with uncommitted changes" * side.dirty
    return f"the run measured {side.commit!s:.12}{edits}, and the PR's head is {pr.head:.12}."


def _comment(report: Report, pr: PullRequest, images: list[Image]) -> str:
    own = pr.own_comments()
    old = next(filter(_is_report, reversed(own)), None)
    body, files = _with_report(old.body if old else "", report, images), [image.file for image in images]
    if old and not images:
        pr.rewrite(old, body)
        return old.url
    if old and old == own[-1]:
        return pr.comment(body, files, edit_last=True)
    try:  # gh can attach only to the account's last comment, or to a new one
        return pr.comment(body, files)
    finally:  # even a gh that fails may have made that comment
        if old and next(filter(_is_report, reversed(pr.own_comments())), old).id != old.id:
            pr.delete(old)


def _is_report(comment: Comment) -> bool:
    return [mark[0] for mark in _marks(comment.body)] == [START, END]


def _marks(text: str) -> list[re.Match[str]]:
    """Those in a block of code are only quoted."""
    quoted = [range(*block.span()) for block in _FENCED.finditer(text)]
    return [mark for mark in _MARK.finditer(text) if not any(mark.start() in block for block in quoted)]


def _describe(report: Report, pr: PullRequest, images: list[Image]) -> str:
    body = _with_report(pr.description(), report, images)
    pr.describe(body, [image.file for image in images])
    return pr.url


def _with_report(text: str, report: Report, images: list[Image]) -> str:
    """Between the text's marks, or else at its end, and shortened to the room that the rest leaves."""
    marks = _marks(text)
    if marks and [mark[0] for mark in marks] != [START, END]:
        raise InputError(
            f"the PR's description should have the lines {START} and {END} once each, in that order. "
            "Restore them, or delete the old report with its marks."
        )
    before, after = (text[: marks[0].start()], text[marks[1].end() :]) if marks else (text and f"{text}\n\n", "")
    if (room := LIMIT - len((before + after).encode())) < _LEAST_ROOM:
        raise InputError("the text around the report leaves no room for it. Shorten that, or post a new comment.")
    return before + marked(report, room, images) + after
