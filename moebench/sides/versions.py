"""From the options of `run` and `ab` to their sides."""

import os
import re
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path, PurePosixPath

from moebench.backends import BACKENDS, EVERY_BACKEND
from moebench.common import changes, some
from moebench.errors import InputError
from moebench.host.cache import cached, digest, reserved_folder
from moebench.host.scratch import scratch_folder
from moebench.privacy import REDACTED, is_secret, scrub
from moebench.results.records import BASE, ONLY, PR, SideRecord
from moebench.scenario.reader import Given
from moebench.scenario.sweep import Values
from moebench.sides.checkout import Checkouts, built_sources, jit_folders, native_sources, same_binaries
from moebench.sides.git import GitError, Repository, Snapshot
from moebench.sides.libraries import jit_caches, sglang_caches
from moebench.sides.side import HARNESS, Side, find_interpreter, own_caches, process_environment, sources_in

MOST_NAMED = 1000  # files that differ between the sides


@dataclass(frozen=True)
class SideRequest:
    """What the user asked of one side."""

    python: str
    ref: str | None = None
    variables: dict[str, str] = field(default_factory=dict)
    settings: Values = field(default_factory=dict)


@dataclass(frozen=True)
class Version:
    """A side's code before it is checked out. Without a snapshot it is a plain folder, used in place."""

    record: SideRecord
    request: SideRequest
    snapshot: Snapshot | None = None


def only_side(python: str | None) -> Side:
    """From the option `--python`."""
    folder, record = Path.cwd().resolve(), SideRecord(name=ONLY)
    with suppress(InputError, GitError):  # a run needs no repository, so one that git refuses is left unnamed
        if (repository := Repository.around(folder, scratch_folder())) and (head := repository.commit("HEAD")):
            record.dirty = repository.is_dirty()
            record.commit, record.commit_date = head, repository.commit_date(head)
    return Side(record, find_interpreter("--python", python), folder)


def resolve_versions(
    folder: Path, requests: dict[str, SideRequest], same_code: bool
) -> tuple[list[Version], Snapshot | None]:
    """Each side's version, and the working tree as it is now. With `same_code`, the working tree is every side's."""
    repository = Repository.around(folder, scratch_folder())
    if repository is None:
        if not same_code:
            raise InputError(
                f"{folder} is not in a git repository. Run inside one or give --repo DIR; "
                "or compare settings, such as --base-set backend=torch --pr-set backend=triton."
            )
        return [Version(_record(name, request), request) for name, request in requests.items()], None
    head, working = repository.commit("HEAD"), repository.snapshot_of_working_tree()
    commits = {
        name: repository.require_commit(f"--{name.partition('-')[0]}", request.ref)
        for name, request in requests.items()
        if request.ref is not None
    }
    if BASE not in commits and not same_code:
        tip = commits.get(PR, head)
        if tip is None:
            raise InputError("the repository has no commit yet. Commit the base, then make your change.")
        commits[BASE] = repository.merge_base(tip)
    dirty = head is None or repository.snapshot_of_commit(head).files != working.files
    versions: list[Version] = []
    for name, request in requests.items():
        snapshot = repository.snapshot_of_commit(commits[name]) if name in commits else working
        record = _record(name, request)
        record.commit, record.dirty = commits.get(name, head), dirty and name not in commits
        record.commit_date = record.commit and repository.commit_date(record.commit)
        record.tree, record.native = (
            digest(sorted(snapshot.files.items())),
            digest(sorted(native_sources(snapshot).items())),
        )
        if name == BASE and name in commits and request.ref is None:
            record.ref = "merge base"
        if name == PR and versions and (base := versions[0].snapshot):
            record.changed_files = sorted(scrub(path) for path, *_ in changes(base.files, snapshot.files))[:MOST_NAMED]
            record.notes += _missing_submodules(base, snapshot)
        versions.append(Version(record, request, snapshot))
    return versions, working


def _missing_submodules(base: Snapshot, pr: Snapshot) -> list[str]:
    """One that both sides lack alike changes no comparison."""
    remedy = "Check that side out, and run `git submodule update --init --recursive`."
    return [
        f"The {name} ran without its submodule {scrub(path)}, which this clone has not fetched. {remedy}"
        for name, own, other in (("base", base, pr), ("PR", pr, base))
        for path, commit in own.missing.items()
        if other.missing.get(path) != commit
    ]


def default_settings(working: Snapshot | None) -> Values:
    """In an engine's checkout, the kernel under test is that engine's unless the scenario names another."""
    for name, info in BACKENDS.items():
        if working and info.checkout_marker in working.files:
            values, root = {"backend": name, "timeout": info.jit.timeout}, working.repository.root
            return {key: Given(str(value), f"the default {key}", root) for key, value in values.items() if value}
    return {}


def in_place(versions: list[Version], folder: Path) -> list[Side]:
    """Sides without checkouts, for a dry run."""
    return [Side(version.record, version.request.python, folder, version.request.variables) for version in versions]


def check_out(
    versions: list[Version],
    working: Snapshot | None,
    folder: Path,
    build: str | None,
    exit_stack: ExitStack,
    say: Callable[[str], None],
) -> list[Side]:
    if working is None and build:
        raise InputError("--build needs a git repository, to build each side in a copy. Build by hand instead.")
    to_build = _changed_built_sources(versions[0].snapshot, versions[1].snapshot)
    if build and to_build:
        _require_compiling(build, versions)
    checkouts = Checkouts(working, build, exit_stack, say) if working else None
    place = working.repository.root if working else folder
    harness = _frozen_harness(exit_stack) if HARNESS.is_relative_to(place) else HARNESS
    sides = []
    for version in versions:
        name, request = version.record.name, version.request
        root, variables = folder, {"PYTHONDONTWRITEBYTECODE": "1"}
        if checkouts and version.snapshot:
            environment = process_environment(request.python, request.variables)
            root, variables = checkouts.make(name, version.snapshot, request.python, environment), {}
        caches = reserved_folder("compiled", f"{name}-{digest(root, request.python, request.variables)}", exit_stack)
        variables |= own_caches(name, place, request.python, caches, exit_stack)
        variables |= jit_caches(version.snapshot, request.python, request.variables, caches, exit_stack)
        variables |= sglang_caches(root, Path(variables["TRITON_CACHE_DIR"])) | request.variables
        repository = place if working else None
        own_natives = bool(working and version.snapshot and built_sources(working) != built_sources(version.snapshot))
        settings = sorted(item for item in request.variables.items() if not is_secret(*item))
        version.record.setup = digest(root.name, build, settings)  # a checkout's name covers its built files
        sides.append(
            Side(version.record, request.python, root, variables, repository, (), caches, harness, own_natives)
        )
    base, pr = sides[:2]
    if build and to_build and same_binaries(base.root, pr.root):
        pr.record.notes.append(
            "The sides' native sources differ, but --build gave both the same binaries, so that change did not run. "
            "Check that the build compiles, and does not download or reuse them."
        )
    if to_build and not build and working and jit_folders(working):  # its extension is then a package of its own
        pr.record.notes.append(
            f"The PR changes {scrub(some(to_build, 3))}, which only a build compiles, so that change did not run. "
            "Say how to build a side with --build CMD."
        )
    old, new = (version.snapshot for version in versions[:2])
    changed = _changed_packages(old, new)
    return [
        replace(
            side,
            foreign=tuple(other.root for other in sides if other.record.tree != side.record.tree),
            changed_packages=changed,
            former_paths=new.former_paths(old) if side is base and old and new else {},
        )
        for side in sides
    ]


def _require_compiling(build: str, versions: list[Version]) -> None:
    inline = dict(re.findall(r"(\w+)=[\"']?([^\s\"';]*)", build))
    for version, info in product(versions, EVERY_BACKEND):
        variables = process_environment(version.request.python, version.request.variables) | inline
        names = [name for name in info.download_variables if variables.get(name, "") not in ("", "0")]
        if names and version.snapshot and info.checkout_marker in version.snapshot.files:
            raise InputError(
                f"{names[0]} is set, so --build would download binaries, but the sides' native sources differ. "
                "Unset it, so that each side compiles its own."
            )


def _changed_built_sources(base: Snapshot | None, pr: Snapshot | None) -> list[str]:
    return sorted(path for path, *_ in changes(built_sources(base), built_sources(pr))) if base and pr else []


def _changed_packages(base: Snapshot | None, pr: Snapshot | None) -> tuple[str, ...]:
    if not (base and pr):
        return ()
    folders = {folder for path, *_ in changes(base.files, pr.files) for folder in PurePosixPath(path).parents}
    packages = {folder for folder in folders if f"{folder}/__init__.py" in pr.files}
    return tuple(sorted({folder.name for folder in packages if folder.parent not in packages}))


def _record(name: str, request: SideRequest) -> SideRecord:
    overrides = (name for info in EVERY_BACKEND for name in info.config_variables)
    inherited = [key for key in overrides if os.environ.get(key) and key not in request.variables]
    return SideRecord(
        name=name,
        ref=request.ref and scrub(request.ref),
        env={key: REDACTED if is_secret(key, value) else scrub(value) for key, value in request.variables.items()},
        settings={key: scrub(str(given.plain)) for key, given in request.settings.items()},
        notes=[f"{key} is set in the environment, so a side's own tuned configs may go unread." for key in inherited],
    )


def _frozen_harness(exit_stack: ExitStack) -> Path:
    """A copy, for a user who edits moebench itself while it runs."""
    sources = [(str(file.relative_to(HARNESS)), file.read_bytes()) for file in sources_in(HARNESS)]

    def fill(folder: Path) -> None:
        shutil.copytree(HARNESS, folder / "moebench", ignore=shutil.ignore_patterns("__pycache__"))

    return cached("harness", digest(sources), fill, exit_stack) / "moebench"
