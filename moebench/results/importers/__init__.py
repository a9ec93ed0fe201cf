"""Other tools' result files, recognised by content. A new tool is one file and one line in `TOOLS`."""

from collections import Counter
from pathlib import Path

from moebench.errors import InputError
from moebench.files import json_values, read_text
from moebench.results.importers import aiperf, guidellm, llama_bench, sglang, vllm
from moebench.results.importers.base import Imported

# SGLang comes first: its files have most of vLLM's keys.
TOOLS = {"SGLang": sglang, "vllm bench serve": vllm, "guidellm": guidellm, "aiperf": aiperf, "llama-bench": llama_bench}


def read_results(path: Path) -> tuple[str, dict[str, Imported]]:
    """The tool's name, and each result by a name that is unique in the file."""
    text = read_text(path, limit_mib=1024)
    if not text.strip():
        raise InputError(f"{path} is empty. Check that the tool that was to write it finished.")
    is_json = path.suffix.lower() in (".json", ".jsonl") or text.lstrip().startswith(("{", "["))
    values = [value for _, value in json_values(path, text)] if is_json else []
    objects = [item for value in values for item in (value if isinstance(value, list) else [value])]
    first = objects[0] if objects and isinstance(objects[0], dict) else {}
    tool = next((name for name, module in TOOLS.items() if module.recognises(first)), None)
    if tool is None:
        raise InputError(f"{path} is neither a stored run nor a result file of {', '.join(TOOLS)}. Check the path.")
    if not all(isinstance(item, dict) and TOOLS[tool].recognises(item) for item in objects):
        raise InputError(f"{path} starts as a file of {tool}, but holds something else too. Split it.")
    try:
        results: list[Imported] = list(TOOLS[tool].read(objects))
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"{path} looks like a file of {tool}, but {cause}. Use the file as the tool wrote it."
        ) from None
    if not results:
        raise InputError(f"{path} is a file of {tool}, but holds no result.")
    seen: Counter[str] = Counter()
    named = {}
    for result in results:
        seen[result.name] += 1
        named[result.name if seen[result.name] == 1 else f"{result.name} #{seen[result.name]}"] = result
    return tool, named
