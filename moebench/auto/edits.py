"""Which lines of a Python file must run for an edit to matter. Comments, docstrings and layout are no edit."""

import ast
import copy
import sys
from collections.abc import Iterator
from difflib import SequenceMatcher

from moebench.common import changes

Span = tuple[int, int]  # the first and the last line
EVERYWHERE: Span = (0, sys.maxsize)  # the edit acts where no line shows it, as a constant or a Triton kernel does
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_BODIES = ("body", "orelse", "finalbody")
# Any other decorator may compile a function or remember its result, and then its lines do not run in each call.
_PLAIN_DECORATORS = {"staticmethod", "classmethod", "property", "override", "no_grad", "inference_mode"}


def edited_spans(old_source: bytes, new_source: bytes) -> list[Span]:
    """In the new file."""
    try:
        old, new = (_without_docstrings(ast.parse(source)) for source in (old_source, new_source))
    except (SyntaxError, ValueError, RecursionError):
        return [EVERYWHERE]
    before, after, old_names, new_names = _imports(old), _imports(new), _names(old), _names(new)
    # An import may come or go with the lines that use it. Any other rebinds a name, or is there for its effect.
    with_uses = (new_names - old_names - before.keys()) | (old_names - new_names - after.keys())
    if any(name not in with_uses for name, *_ in changes(before, after)):
        return [EVERYWHERE]
    known = old_names | before.keys()
    kept = ([each for each in module.body if not _is_only_a_name(each, known)] for module in (old, new))
    spans = list(_edits(next(kept), next(kept), None, _called_on_import(new)))
    return [EVERYWHERE] if EVERYWHERE in spans else spans


def _edits(old: list[ast.stmt], new: list[ast.stmt], around: Span | None, early: set[str]) -> Iterator[Span]:
    """`around` is the statement that holds these, or None if they run on import. `early` names functions that do."""
    matcher = SequenceMatcher(None, list(map(_head, old)), list(map(_head, new)), autojunk=False)
    for kind, old_start, old_stop, start, stop in matcher.get_opcodes():
        gone, come = old[old_start:old_stop], new[start:stop]
        if kind == "equal":
            for before, after in zip(gone, come, strict=True):
                yield from _inner_edits(before, after, around, early)
        elif around:
            yield from map(_span, come) if come else [around]
        else:
            yield from (EVERYWHERE for each in gone if not (_name(each) and _name(each) in map(_name, come)))
            for each in come:  # a new function or class matters only through an edit that uses it, or its own lines
                is_new = _name(each) and _name(each) not in map(_name, old)
                yield _span(each) if is_new or _is_traceable(each, early) else EVERYWHERE


def _inner_edits(old: ast.stmt, new: ast.stmt, around: Span | None, early: set[str]) -> Iterator[Span]:
    if ast.dump(old) == ast.dump(new):
        return
    if isinstance(new, _FUNCTIONS) and not _is_traceable(new, early):
        yield EVERYWHERE
        return
    inner = _span(new) if around or isinstance(new, _FUNCTIONS) else None
    for name in _BODIES:
        yield from _edits(getattr(old, name, []), getattr(new, name, []), inner, early)


def _head(statement: ast.stmt) -> str:
    """Without the statements inside it."""
    head = copy.copy(statement)
    vars(head).update({name: [] for name in _BODIES if hasattr(head, name)})
    return ast.dump(head)


def _name(statement: ast.stmt) -> str | None:
    return getattr(statement, "name", None)


def _span(statement: ast.stmt) -> Span:
    return statement.lineno, statement.end_lineno or statement.lineno


def _is_traceable(statement: ast.stmt, early: set[str]) -> bool:
    if not isinstance(statement, _FUNCTIONS) or statement.name in early:
        return False
    decorators = {ast.unparse(each).partition("(")[0].rpartition(".")[2] for each in statement.decorator_list}
    return decorators <= _PLAIN_DECORATORS


def _is_only_a_name(statement: ast.stmt, known: set[str]) -> bool:
    """An import, or a new constant. Whatever in this file uses either is an edit itself."""
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    is_new = bool(targets) and all(isinstance(each, ast.Name) and each.id not in known for each in targets)
    return isinstance(statement, ast.Import | ast.ImportFrom) or is_new


def _names(module: ast.Module) -> set[str]:
    """Those that it uses or defines, apart from its imports."""
    used = {node.id for node in ast.walk(module) if isinstance(node, ast.Name)}
    return used.union(filter(None, map(_name, module.body)))


def _imports(module: ast.Module) -> dict[str, tuple[object, ...]]:
    return {
        alias.asname or alias.name: (getattr(each, "module", None), getattr(each, "level", 0), alias.name)
        for each in module.body
        if isinstance(each, ast.Import | ast.ImportFrom)
        for alias in each.names
    }


def _called_on_import(module: ast.Module) -> set[str]:
    outside = (each for each in module.body if not isinstance(each, (*_FUNCTIONS, ast.ClassDef)))
    return {ast.unparse(node.func) for each in outside for node in ast.walk(each) if isinstance(node, ast.Call)}


def _without_docstrings(module: ast.Module) -> ast.Module:
    for node in ast.walk(module):
        if isinstance(node, (ast.Module, ast.ClassDef, *_FUNCTIONS)) and ast.get_docstring(node) is not None:
            del node.body[0]
    return module
