"""Names the files that a worker loaded by where they came from, and refuses those of another side."""

import filecmp
import re
from pathlib import Path
from typing import Any

from moebench.errors import JobError
from moebench.host.cache import cache_folder
from moebench.privacy import scrub
from moebench.results.records import Loaded
from moebench.sides.side import Side

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.+)")


def origin(side: Side, path: str) -> str:
    file = Path(path).resolve()
    if match := _INSTALLED.fullmatch(str(file)):
        return f"installed:{match[1]}"
    if file.is_relative_to(side.harness):
        return f"installed:{file.relative_to(side.harness.parent)}"
    if file.is_relative_to(side.root):
        return scrub(f"checkout:{file.relative_to(side.root)}")
    if inner := _in_repository(side, file):
        return scrub(f"{'given' if _is_given(side, file) else 'working-tree'}:{inner}")
    return f"outside:{scrub(str(side.at_home(file)))}"


def name_loaded(side: Side, report: dict[str, Any], backend: str) -> Loaded:
    """`backend` is the kernel as the worker got it. A side that lacks its file may take it from beside the scenario."""
    for path in report["code"]:
        if side.own_natives and not path.endswith(".py") and origin(side, path).startswith("working-tree:"):
            raise JobError(
                f"the {side.name} side loaded {path}, which was built from your working tree, but its own native "
                "sources differ. Say how to build a side with --build CMD, and load the library from the side's folder."
            )
        if _is_foreign(side, Path(path)) and path != backend.rpartition(":")[0]:
            raise JobError(
                f"the {side.name} side loaded {path}, which is not its own copy, so the comparison would be false. "
                "An editable install or PYTHONPATH leads there. Point it at this checkout, add the module to the "
                "side if it lacks it, or use --python with an environment that has only the package's dependencies."
            )
    files = {
        origin(side, path): content
        for path, content in (report["code"] | report["data"]).items()
        if not (side.caches and Path(path).is_relative_to(side.caches))  # generated from the other files
    }
    return Loaded(files=files, packages=report["packages"])


def scrub_log(side: Side, text: str) -> str:
    """With the side's folders taken out of paths, which also lets two sides' logs be compared."""
    stand_ins = ((side.harness.parent, ""), (side.root, ""), (side.mirror, "/"), (cache_folder(), "<cache>/"))
    for folder, stand_in in stand_ins:
        if folder and folder != folder.parent:
            text = text.replace(f"{folder}/", stand_in).replace(f'"{folder}"', f'"{stand_in or "."}"')
    return scrub(text).encode(errors="backslashreplace").decode()  # a path that is not UTF-8 leaves surrogates


def _is_given(side: Side, file: Path) -> bool:
    """Data that one of the side's variables points to, such as a tuned config, is not borrowed for want of its own."""
    is_code = file.suffix == ".py" or ".so" in file.suffixes
    named = (Path(value) for value in side.variables.values() if value.startswith("/"))
    return not is_code and any(file.is_relative_to(folder) for folder in named)


def _is_foreign(side: Side, file: Path) -> bool:
    if any(file.is_relative_to(root) for root in side.foreign):
        return True
    if not side.foreign or file.is_relative_to(side.root):  # the cache may lie inside the repository
        return False
    if inner := _in_repository(side, file):
        return any((root / inner).exists() for root in (side.root, *side.foreign))
    # Another worktree or clone of the repository is harmless only where it has what this side has.
    other = next((folder for folder in file.parents if (folder / ".git").exists()), None)
    if other is None or file.is_relative_to(side.harness) or not (own := side.root / file.relative_to(other)).is_file():
        return False
    return not filecmp.cmp(own, file, shallow=False)


def _in_repository(side: Side, file: Path) -> Path | None:
    """A node may have the user's repository too, on a shared disk."""
    if side.repository and side.at_home(file).is_relative_to(repository := side.at_home(side.repository)):
        return side.at_home(file).relative_to(repository)
    return None
