"""`moebench post` with the real `gh`, whose `http_unix_socket` setting sends everything to a mock of GitHub."""

import os
import re
import tempfile
from pathlib import Path

import pytest
from commands import SMALL, commit, git, kernel, moebench, write
from mock_github import URL, GitHub, serving

from moebench.github.gh import PullRequest
from moebench.github.post import END, START, post
from moebench.report.plots.canvas import Plot
from moebench.report.render import Report
from moebench.report.sources import read_document

pytestmark = pytest.mark.slow
RESULTS = Path(__file__).parents[2] / "results"
RUN = RESULTS / "h100-vllm-auto"
ASSET = r"!\[[^]]+\]\(https://github.com/user-attachments/assets/\d+\)"


@pytest.fixture
def github(tools, tmp_path, monkeypatch):
    commit(tmp_path, {})
    git(tmp_path, "remote", "add", "origin", "https://github.com/team/kernels.git")
    git(tmp_path, "checkout", "-qb", "faster")
    for name in [name for name in os.environ if re.match("(GH|GITHUB)_|.*_proxy$", name, re.IGNORECASE)]:
        monkeypatch.delenv(name)
    with tempfile.TemporaryDirectory() as own, serving(state := GitHub(), f"{own}/socket"):  # a socket's path is short
        write(Path(own), {"config.yml": f"version: 1\nhttp_unix_socket: {own}/socket\ntelemetry: disabled\n"})
        variables = {"GH_CONFIG_DIR": own, "XDG_STATE_HOME": own, "XDG_CACHE_HOME": own, "GH_TELEMETRY": "false"}
        for name, value in (variables | {"GH_TOKEN": "gho_test", "PATH": f"{tools}:{os.environ['PATH']}"}).items():
            monkeypatch.setenv(name, value)
        yield state


@pytest.fixture(scope="module")
def report():
    """Its plots are drawn once."""
    drawn = Report(read_document(RUN))
    pictures = {plot.name: plot.png() for plot, _ in drawn._plots}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Plot, "png", lambda plot, draw=Plot.png: pictures.get(plot.name) or draw(plot))
        yield drawn


@pytest.fixture
def send(report, tmp_path):
    def send(in_description=False):
        said = []
        post(report, PullRequest.find(tmp_path, 7), in_description, said.append)
        return " ".join(said)

    return send


def test_the_report_goes_to_the_branchs_pr_with_its_plots(github, tmp_path, report):
    done = moebench(tmp_path, "post", RUN)
    (text,) = github.texts
    assert (done.status, done.stdout, github.body) == (0, f"{URL}#issuecomment-0\n", "")
    assert len(re.findall(ASSET, text)) == len(github.uploads) == text.count("![") == 4
    assert all(upload.startswith(b"\x89PNG") for upload in github.uploads)
    assert (text.startswith(START), text.endswith(END), "mermaid" in text) == (True, True, False)
    assert report.document.headline in text
    assert "the PR's head is 000000000000" in done.stderr


@pytest.mark.parametrize(("token", "later"), [("gho_test", []), ("gho_test", ["Thanks!"]), ("ghs_test", ["Thanks!"])])
def test_a_second_post_replaces_only_its_own_comment(github, send, monkeypatch, token, later):
    monkeypatch.setenv("GH_TOKEN", token)
    others = [f"{START}\nsomeone else's\n{END}", *["+1"] * 120]
    for text in others:
        github.add(text, own=False)
    quote = github.add(f"> {START}\n> quoted\n> {END}")["body"]
    github.add(f"A remark.\r\n{START}\r\nold numbers\r\n{END}\r\nAnother.")
    for text in later:
        github.add(text)
    send()
    (new,) = (text for text in github.texts if text.startswith("A remark."))
    assert [text for text in github.texts if text != new] == [*others, quote, *later]
    assert ("old numbers" in new, new.endswith(f"{END}\r\nAnother.")) == (False, True)
    assert bool(re.search(ASSET, new)) == (token == "gho_test")


@pytest.mark.parametrize(
    ("obstacle", "in_description"),
    [({"permission": "READ"}, False), ({"uploads_left": 1}, False), ({"uploads_left": 1}, True)],
)
def test_the_chart_stands_in_for_plots_that_cannot_be_attached(github, send, obstacle, in_description):
    vars(github).update(obstacle)
    github.add(f"{START}\nold numbers\n{END}")
    github.add("Thanks!")
    assert "could not be attached" in send(in_description)
    (text,) = [github.body] if in_description else set(github.texts) - {"Thanks!"}
    assert ("```mermaid" in text, "![" in text, text.count(START), len(github.comments)) == (True, False, 1, 2)


@pytest.mark.parametrize("token", ["gho_test", "ghs_test"])
def test_the_description_keeps_all_but_its_marked_part(github, send, monkeypatch, token):
    monkeypatch.setenv("GH_TOKEN", token)
    github.body = before = "Größer: ![mine](./change.png) \\1\r\n" + "x" * 57_000
    send(in_description=True)
    github.body += (after := "\r\n\r\nCloses #3.\r\n")
    assert ("could not be attached" in send(in_description=True)) == (token == "ghs_test")
    assert re.fullmatch(f"{re.escape(before)}\n\n{START}.*Shortened.*{END}{re.escape(after)}", github.body, re.DOTALL)
    assert (github.body.count(START), github.comments) == (1, [])
    assert len(re.findall(ASSET, github.body)) == (4 if token == "gho_test" else 0)


@pytest.mark.parametrize("fence", ["````", "~~~"])
def test_marks_in_a_block_of_code_are_not_its_own(github, send, monkeypatch, fence):
    monkeypatch.setenv("GH_TOKEN", "ghs_test")
    github.body = quote = f"A dry run:\r\n{fence}text\r\n{START}\r\n```\r\nmine\r\n```\r\n{END}\r\n{fence}\r\n"
    github.add(quote)
    for in_description in (False, True, False, True):
        send(in_description)
    assert (github.texts[0], len(github.texts)) == (quote, 2)
    assert (github.body.startswith(quote), github.body.count(START)) == (True, 2)


@pytest.mark.parametrize("body", [f"{START}\nmine", f"{END}\nmine\n{START}", "x" * 65_000])
def test_a_description_that_cannot_take_the_report_is_left_alone(github, send, body):
    github.body = body
    with pytest.raises(ValueError, match=r"once each|no room"):
        send(in_description=True)
    assert (github.body, github.uploads) == (body, [])


def test_a_missing_pr_and_a_refused_write_are_errors(github, tmp_path, send):
    done = moebench(tmp_path, "post", RUN, "--pr", "8")
    assert (done.status, "Could not resolve" in done.stderr) == (1, True)
    github.writable = False
    with pytest.raises(RuntimeError, match="not accessible"):
        send()


def test_a_dry_run_needs_no_gh_and_a_post_says_that_it_does(tmp_path):
    done = moebench(tmp_path, "post", RUN, "--dry-run", env={"PATH": ""})
    assert (done.status, done.stdout) == (0, f"{START}\n{Report(read_document(RUN)).text('markdown')}\n{END}\n")
    done = moebench(tmp_path, "post", RUN, env={"PATH": ""})
    assert (done.status, "not on the PATH" in done.stderr) == (1, True)


def test_ab_posts_when_asked_and_keeps_its_exit_status(github, tmp_path):
    git(tmp_path, "checkout", "-q", "main")
    commit(tmp_path, {"k.py": kernel(), "s.yaml": f"{SMALL}backend: k.py:fused_moe\n"})
    assert moebench(tmp_path, "ab", "s.yaml", "--post").status == 1  # this branch has no PR
    assert not (tmp_path / "results").exists()
    git(tmp_path, "checkout", "-qB", "faster")
    github.head, asked = commit(tmp_path, {"k.py": kernel(after="out = out * 2")}), len(github.requests)
    assert moebench(tmp_path, "ab", "s.yaml", "--post", "--dry-run").status == 0
    assert len(github.requests) == asked
    done = moebench(tmp_path, "ab", "s.yaml", "--post", "--to", "json")
    assert (done.status, done.rows[0]["verdict"], "Note" in done.stderr) == (3, "broke", False)
    assert ["Broke: 1 case" in text for text in github.texts] == [True]
