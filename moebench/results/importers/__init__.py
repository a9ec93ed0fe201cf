"""Other tools' result files, recognised by content. A new tool is one file and one line in `TOOLS`."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from moebench.errors import InputError
from moebench.files import json_values, read_text
from moebench.results.importers import aiperf, guidellm, llama_bench, lm_eval, sglang, vllm
from moebench.results.importers.base import Imported, ImpossibleValue
from moebench.results.importers.plausible import checked

# SGLang comes first: its files have most of vLLM's keys.
TOOLS = {
    "SGLang": sglang,
    "vllm bench serve": vllm,
    "guidellm": guidellm,
    "aiperf": aiperf,
    "llama-bench": llama_bench,
    "lm-eval": lm_eval,
}


@dataclass(frozen=True)
class ResultFile:
    name: str
    tool: str
    results: dict[str, Imported]  # by a name that is unique in the file


def read_results(path: Path) -> ResultFile:
    text = read_text(path, limit_mib=1024)
    if not text.strip():
        raise InputError(f"{path} is empty. Check that the tool that was to write it finished.")
    is_json = path.suffix.lower() in (".json", ".jsonl") or text.lstrip().startswith(("{", "["))
    values = [value for _, value in json_values(path, text)] if is_json else []
    objects = [item for value in values for item in (value if isinstance(value, list) else [value])]
    first = objects[0] if objects and isinstance(objects[0], dict) else {}
    tool = next((name for name, module in TOOLS.items() if module.recognises(first)), None)
    if tool is None:
        cause = "its keys are none that moebench knows" if is_json else "it is not JSON"
        raise InputError(
            f"{path} is neither a stored run nor a result file of {', '.join(TOOLS)}: {cause}. "
            "Give the JSON or JSONL results that a recent version of one of these saved."
        )
    if not all(isinstance(item, dict) and TOOLS[tool].recognises(item) for item in objects):
        raise InputError(f"{path} starts as a file of {tool}, but holds something else too. Split it.")
    try:
        found = lm_eval.read(objects, path) if tool == "lm-eval" else TOOLS[tool].read(objects)  # it has more files
        results = [replace(result, summary=checked(result.summary)) for result in found]
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(f"{path} looks like a file of {tool}, but {_cause_and_remedy(error)}.") from None
    if not results:
        raise InputError(f"{path} is a file of {tool}, but holds no result. Check that it got past its warm-up.")
    seen: Counter[str] = Counter()
    named = {}
    for result in results:
        seen[result.name] += 1
        named[result.name if seen[result.name] == 1 else f"{result.name} #{seen[result.name]}"] = result
    return ResultFile(path.name, tool, named)


def _cause_and_remedy(error: Exception) -> str:
    if isinstance(error, ImpossibleValue):
        return f"{error}. Undo any edit to the file, or run that benchmark again"
    if isinstance(error, ValueError):  # an importer's own, which has its remedy
        return str(error)
    cause = f"it has no {error}" if isinstance(error, KeyError) else f"a value has an unknown form ({error})"
    return f"{cause}. If it was not edited, moebench does not know this version's layout: use another version"
