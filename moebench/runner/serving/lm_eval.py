"""Starts lm-eval under moebench's own interpreter, so that both sides get the same one, and reads what it leaves."""

import json
import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from difflib import get_close_matches
from pathlib import Path

from moebench.errors import InputError
from moebench.host.process import ManagedProcess
from moebench.host.scratch import scratch_folder
from moebench.results.accuracy import Score
from moebench.results.importers import read_results
from moebench.serving import lm_eval_main
from moebench.serving.lm_eval_main import FACTS, PROGRESS, Job
from moebench.serving.log import find_cause
from moebench.sides.side import process_environment

INSTALL = "Install it beside moebench: pip install '/path/to/moebench[evaluate]'"
_NOT_INSTALLED = ("ImportError", "ModuleNotFoundError")
_WATCH_SECONDS = 0.25
_LONGEST_ERROR = 500


class LmEvalFailed(Exception):
    """Its text is the cause."""


@dataclass(frozen=True)
class Finished:
    scores: list[Score]
    prompt_bytes: int  # of the longest
    reply_tokens: int  # the most that a request asks for


def run_lm_eval(job: Job, variables: Mapping[str, str], watch: Callable[[str], None]) -> Finished:
    """`watch` is often told how many requests are answered, and ends the job if it raises."""
    with ExitStack() as exit_stack:
        folder = scratch_folder()
        exit_stack.callback(shutil.rmtree, folder, ignore_errors=True)
        command = [sys.executable, "-P", lm_eval_main.__file__, json.dumps(asdict(job)), str(folder)]
        quiet = {"TQDM_DISABLE": "1", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "LOCAL_RANK": "0"}
        process = ManagedProcess(command, Path.cwd(), process_environment(sys.executable, quiet | dict(variables)))
        exit_stack.callback(process.stop)
        progress = ""
        while (ending := process.exit_reason(_WATCH_SECONDS)) is None:
            with suppress(FileNotFoundError):
                progress = (folder / PROGRESS).read_text() or progress
            watch(progress)
        if not (folder / FACTS).is_file():
            raise LmEvalFailed(": ".join(filter(None, (f"lm-eval {ending}", find_cause(process.log_tail())[0]))))
        return _read(job, folder)


def _read(job: Job, folder: Path) -> Finished:
    facts = json.loads((folder / FACTS).read_text())
    if error := " ".join(facts.get("error", "").split()):
        error = error if len(error) <= _LONGEST_ERROR else f"{error[:_LONGEST_ERROR].rpartition(' ')[0]} …"
        raise LmEvalFailed(f"{error}. {INSTALL}" if error.startswith(_NOT_INSTALLED) else error)
    if "known_tasks" in facts:
        near = get_close_matches(job.task.lower(), facts["known_tasks"], n=1)
        advice = f"Did you mean '{near[0]}'?" if near else "`lm-eval ls tasks` lists its tasks"
        raise LmEvalFailed(f"lm-eval has no such task. {advice}")
    if (file := next(folder.glob("results_*.json"), None)) is None:
        raise LmEvalFailed("lm-eval saved no results. Check that the temporary folder has room")
    try:
        (result,) = read_results(file).results.values()
    except InputError as error:
        raise LmEvalFailed(str(error).partition("lm-eval, but ")[2] or str(error)) from None
    return Finished(list(result.scores), facts["prompt_bytes"], facts["reply_tokens"])
