"""Reads a repository without changing it: every index and every new object goes to a scratch folder."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from moebench.errors import InputError, JobError, suggest

MAIN_BRANCHES = ("main", "master", "origin/main", "origin/master", "upstream/main", "upstream/master")
_SUBMODULE_MODE = "160000"
# Under `git bisect run` or a hook, these would point our commands at the user's own index.
_INHERITED = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")
_RUN_FILE = re.compile(r"run\.json|records\.jsonl|report\.(md|html)|.*\.(png|svg)")
_SAVED_OUTPUT = re.compile(r"(?!readme).*\.(md|html|log)", re.IGNORECASE)  # a build may read a README
_SETTINGS = (
    *("core.splitIndex=false", "core.fsmonitor=false", "core.hooksPath=/dev/null", "core.safecrlf=false"),
    *("core.ignoreStat=false", "core.sparseCheckout=false"),
)


class GitError(JobError):
    pass


@dataclass(frozen=True)
class Snapshot:
    repository: "Repository"
    tree: str
    submodules: dict[str, "Snapshot"]

    @cached_property
    def files(self) -> dict[str, str]:
        """Each path, to its content's hash."""
        files = {path: name for path, (_, name) in self.repository.entries(self.tree).items()}
        for folder, inner in self.submodules.items():
            files |= {f"{folder}/{path}": name for path, name in inner.files.items()}
        return files

    @cached_property
    def missing(self) -> dict[str, str]:
        """Each submodule that this clone has never fetched, to its commit."""
        entries = self.repository.entries(self.tree).items()
        own = {path: name for path, (mode, name) in entries if mode == _SUBMODULE_MODE and path not in self.submodules}
        inner = ((folder, item) for folder, each in self.submodules.items() for item in each.missing.items())
        return own | {f"{folder}/{path}": name for folder, (path, name) in inner}

    def former_paths(self, older: "Snapshot") -> dict[str, str]:
        """Each Python file that git takes for renamed since then, to its path there."""
        return self.repository.renames(older.tree, self.tree, "*.py")

    def export(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.repository.export(self.tree, folder)
        for path, inner in self.submodules.items():
            inner.export(folder / path)


class Repository:
    def __init__(self, root: Path, scratch: Path) -> None:
        self.root, self._scratch = root, Path(tempfile.mkdtemp(dir=scratch))
        self._variables: dict[str, str] = {}
        own = self._git_path("objects")
        # With those of all submodules, so that one which has moved or is not checked out can still be read.
        objects = [own, *_submodule_objects(own.with_name("modules")), *_submodule_objects(self._git_path("modules"))]
        (self._scratch / "objects" / "info").mkdir(parents=True)
        alternates = b"".join(os.fsencode(folder) + b"\n" for folder in dict.fromkeys(objects))
        (self._scratch / "objects" / "info" / "alternates").write_bytes(alternates)
        self._variables = {"GIT_OBJECT_DIRECTORY": str(self._scratch / "objects")}

    @classmethod
    def around(cls, folder: Path, scratch: Path) -> "Repository | None":
        try:
            return cls(Path(_git(folder, {}, "rev-parse", "--show-toplevel").rstrip("\n")).resolve(), scratch)
        except GitError as error:
            if "not a git repository" in str(error) or not shutil.which("git"):
                return None
            raise InputError(f"{error}. Give the repository's working folder as --repo.") from None

    def commit(self, ref: str) -> str | None:
        try:
            return self._git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}").strip()
        except GitError:
            return None

    def commit_date(self, commit: str) -> str:
        return self._git("show", "--no-patch", "--no-show-signature", "--format=%cI", commit).strip()

    def require_commit(self, option: str, ref: str) -> str:
        if commit := self.commit(ref):
            return commit
        names = self._git("for-each-ref", "--count=2000", "--format=%(refname:short)").split()
        hint = suggest(ref, names) if len(names) < 12 or "Did you" in suggest(ref, names) else "Fetch it first."
        raise InputError(f"{option} {ref}: the repository has no such commit, branch or tag. {hint}")

    def merge_base(self, commit: str) -> str:
        """The newest merge base with any copy of the main branch, since the local copy is often stale."""
        mains = [found for name in MAIN_BRANCHES if (found := self.commit(name))]
        if not mains and (default := self._default_branch()):
            mains = [default]
        if not mains:
            raise InputError(
                "the repository has no branch called main or master. Fetch it, or name the base with --base REF."
            )
        try:
            return self._git("merge-base", commit, *mains).strip()
        except GitError:
            raise InputError(
                "the PR shares no history with the main branch. Fetch more of a shallow clone, or use --base REF."
            ) from None

    def last_version(self) -> str:
        with suppress(GitError):
            if match := re.search(r"\d+(\.\d+)+", self._git("describe", "--tags", "--abbrev=0")):
                return match[0]
        return "0.0.0"

    def _default_branch(self) -> str | None:
        """In a clone of one branch, that branch is the remote's default, and no base for itself."""
        with suppress(GitError):
            default = self._git("symbolic-ref", "--short", "refs/remotes/origin/HEAD").strip()
            if default != f"origin/{self._git('branch', '--show-current').strip()}":
                return self.commit(default)
        return None

    def snapshot_of_commit(self, commit: str) -> Snapshot:
        tree = self._git("rev-parse", f"{commit}^{{tree}}").strip()
        submodules = {}
        for path, name in self._submodules(tree).items():
            inner = self._checked_out(path)
            if holder := next((each for each in (inner, self) if each and each.commit(name)), None):
                submodules[path] = holder.snapshot_of_commit(name)
            elif inner:
                raise InputError(f"submodule {path} lacks commit {name[:10]}. Run `git fetch` inside it.")
        return Snapshot(self, tree, submodules)

    def snapshot_of_working_tree(self) -> Snapshot:
        """Tracked and untracked files as they are now, without those that git ignores."""
        index = self._scratch / "working-index"
        if (own := self._git_path("index")).exists():
            shutil.copy2(own, index)  # with its time, which git needs to tell changed files from unchanged ones
        # Files that git was told to overlook still run. Those that a sparse checkout left out keep their content.
        tagged = [(line[0], line[2:]) for line in self._git("ls-files", "-z", "-v").split("\0") if line]
        for flag, paths in (
            ("--no-assume-unchanged", (path for tag, path in tagged if tag.islower())),
            ("--no-skip-worktree", (path for tag, path in tagged if tag in "Ss" and (self.root / path).exists())),
        ):
            self._git("update-index", flag, "-z", "--stdin", index=index, feed=_listing(paths))
        self._git("add", "--update", index=index)
        self._git("update-index", "--add", "-z", "--stdin", index=index, feed=_listing(self._untracked_code()))
        tree = self._git("write-tree", index=index).strip()
        submodules = {}
        for path, name in self._submodules(tree).items():
            if inner := self._checked_out(path):
                submodules[path] = inner.snapshot_of_working_tree()
            elif self.commit(name):
                submodules[path] = self.snapshot_of_commit(name)
        return Snapshot(self, tree, submodules)

    def is_dirty(self) -> bool:
        """Unlike a snapshot, this reads no untracked file, however large."""
        return bool(self._git("status", "--porcelain", "--untracked-files=no") or self._untracked_code())

    def entries(self, tree: str) -> dict[str, tuple[str, str]]:
        """Each path, to its mode and hash."""
        lines = (line.split("\t", 1) for line in self._git("ls-tree", "-r", "-z", tree).split("\0") if line)
        return {path: (head.split()[0], head.split()[2]) for head, path in lines}

    def renames(self, old_tree: str, new_tree: str, pattern: str) -> dict[str, str]:
        """Each new path, to the old one."""
        options = ("-r", "-z", "--find-renames", "--diff-filter=R", "--name-status")
        fields = self._git("diff-tree", *options, old_tree, new_tree, "--", pattern).split("\0")  # status, old, new
        return dict(zip(fields[2::3], fields[1::3], strict=True))

    def export(self, tree: str, folder: Path) -> None:
        index = self._scratch / "export-index"
        self._git("read-tree", tree, index=index)
        self._git("checkout-index", "--all", "--force", f"--prefix={folder}/", index=index)

    def ignored(self) -> list[str]:
        """Paths that git ignores. A folder that is ignored as a whole ends in a slash."""
        listing = self._git("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
        return [path for path in listing.split("\0") if path]

    def _untracked_code(self) -> list[str]:
        """Without virtual environments, stored runs, saved reports and nested repositories, which end in a slash."""
        listed = self._git("ls-files", "-z", "--others", "--exclude-standard").split("\0")
        paths = [Path(name) for name in listed if name and not name.endswith("/")]
        environments = {path.parent for path in paths if path.name == "pyvenv.cfg"} - {Path()}
        runs = {path.parent for path in paths if path.name == "records.jsonl"}
        return [
            str(path)
            for path in paths
            if environments.isdisjoint(path.parents) and not (path.parent in runs and _RUN_FILE.fullmatch(path.name))
            if not (_SAVED_OUTPUT.fullmatch(path.name) or _receives_our_output(self.root / path))
        ]

    def _submodules(self, tree: str) -> dict[str, str]:
        """Each path, to its commit."""
        return {path: name for path, (mode, name) in self.entries(tree).items() if mode == _SUBMODULE_MODE}

    def _checked_out(self, submodule: str) -> "Repository | None":
        return Repository(self.root / submodule, self._scratch) if (self.root / submodule / ".git").exists() else None

    def _git_path(self, name: str) -> Path:
        return self.root / self._git("rev-parse", "--git-path", name).rstrip("\n")

    def _git(self, *arguments: str, index: Path | None = None, feed: str = "") -> str:
        variables = self._variables | ({"GIT_INDEX_FILE": str(index)} if index else {})
        return _git(self.root, variables, *arguments, feed=feed)


def _submodule_objects(modules: Path) -> Iterator[Path]:
    """A submodule's name may have slashes, and it may have submodules of its own."""
    for parent, folders, files in os.walk(modules):
        if "HEAD" in files and "objects" in folders:
            yield Path(parent, "objects")
            folders[:] = {"modules"}.intersection(folders)


def _receives_our_output(file: Path) -> bool:
    """A shell makes that file before the command starts."""
    with suppress(OSError):
        return any(os.path.samestat(file.lstat(), os.fstat(stream)) for stream in (1, 2))
    return False


def _listing(paths: Iterable[str]) -> str:
    return "".join(f"{path}\0" for path in paths)


def _git(folder: Path, variables: dict[str, str], *arguments: str, feed: str = "") -> str:
    inherited = {name: value for name, value in os.environ.items() if name not in _INHERITED}
    settings = [word for setting in _SETTINGS for word in ("-c", setting)]
    try:
        done = subprocess.run(
            ["git", "-C", str(folder), *settings, *arguments],
            env=inherited | variables | {"GIT_OPTIONAL_LOCKS": "0", "LC_ALL": "C"},
            input=os.fsencode(feed),
            capture_output=True,
            check=False,
        )
    except FileNotFoundError:
        raise GitError("git is not installed. Install it, or compare with per-side options only.") from None
    if done.returncode:
        raise GitError(f"git {arguments[0]} failed in {folder}: {done.stderr.decode(errors='replace').strip()}")
    return os.fsdecode(done.stdout)
