"""YAML to values that remember where they were written.

Scalars stay text, and each key's own type reads them: YAML's guesses would turn `010` into 8 and `no` into False.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from moebench.errors import InputError

MAX_DEPTH = 16
MAX_VALUES = 500_000  # with aliases expanded
# What a copy from a web page or a chat brings along: no-break spaces where YAML needs plain ones, and a code fence.
_NO_BREAK_SPACES = re.compile(r"(?:^|(?<=[:,-]))[ \xa0]+", re.MULTILINE)
_FENCE = re.compile(r"^```\w* *$", re.MULTILINE)


@dataclass(frozen=True)
class Given:
    content: "str | list[Given] | dict[str, Given] | None"
    where: str  # "file:line", or the option that set it
    folder: Path  # relative paths start here

    @property
    def plain(self) -> Any:
        if isinstance(self.content, list):
            return [item.plain for item in self.content]
        if isinstance(self.content, dict):
            return {key: item.plain for key, item in self.content.items()}
        return self.content

    def error(self, message: str) -> InputError:
        return InputError(f"{self.where}: {message}")


def parse(text: str, source: str, folder: Path, with_lines: bool = True) -> Given:
    text = _FENCE.sub("", _NO_BREAK_SPACES.sub(lambda spaces: " " * len(spaces[0]), text))
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        values = _count(root, {})
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark if "simple key" in str(error.context) else error.problem_mark or error.context_mark
        where = f"{source}:{mark.line + 1}" if mark and with_lines else source
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{where}: not valid YAML: {cause}. {_remedy(cause)}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(f"{source}: not valid YAML: {error}") from None
    except RecursionError:
        raise InputError(f"{source}: nested more than {MAX_DEPTH} levels deep. Flatten it.") from None
    if root is None:
        return Given(None, source, folder)
    if values > MAX_VALUES:
        raise InputError(f"{source}: more than {MAX_VALUES:,} values once aliases are expanded. Split the file.")
    return _Converter(source, folder, with_lines).convert(root, root, 0)


def _count(node: yaml.Node | None, known: dict[int, int]) -> int:
    """Of the values that aliases expand to, without expanding them."""
    if not isinstance(node, yaml.CollectionNode):
        return 1
    if id(node) not in known:
        children = (value for _, value in node.value) if isinstance(node, yaml.MappingNode) else node.value
        known[id(node)] = 1 + sum(_count(child, known) for child in children)
    return known[id(node)]


def _remedy(cause: str) -> str:
    if "\\t" in cause:
        return "Indent with spaces, not tabs."
    if "escape" in cause:
        return "Put text that has a backslash in single quotes."
    if "single document" in cause:
        return "Keep one scenario in a file, and list its cases under 'cases'."
    if "mapping values" in cause or "expected ':'" in cause:
        return "Write each key as 'key: value', with a space after the colon, and check the indentation."
    return "Check indentation and brackets."


def parse_assignments(option: str, assignments: tuple[str, ...]) -> dict[str, Given]:
    """The `KEY=VALUE` pairs of a command-line option. The last one of a key wins."""
    values = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{option} {assignment}: write it as KEY=VALUE, such as tokens=[1,8].")
        values[_spelling(key)] = parse(value, f"{option} {assignment}", Path.cwd(), with_lines=False)
    return values


def _spelling(key: str) -> str:
    return key.strip().lower().replace("-", "_")


@dataclass(frozen=True)
class _Converter:
    source: str
    folder: Path
    with_lines: bool

    def where(self, node: yaml.Node) -> str:
        return f"{self.source}:{node.start_mark.line + 1}" if self.with_lines else self.source

    def convert(self, node: yaml.Node, anchor: yaml.Node, depth: int) -> Given:
        """`anchor` is the node whose line is reported: a value's key, or the value itself."""
        where = self.where(anchor)
        if depth > MAX_DEPTH:
            raise InputError(f"{where}: nested more than {MAX_DEPTH} levels deep. Flatten it.")
        if isinstance(node, yaml.SequenceNode):
            return Given([self.convert(item, item, depth + 1) for item in node.value], where, self.folder)
        if isinstance(node, yaml.MappingNode):
            return Given(self.mapping(node, depth), where, self.folder)
        if re.search(r"[\0\ud800-\udfff]", node.value):
            raise InputError(f"{where}: {node.value!r} holds an escape that is no character. Use single quotes.")
        return Given(None if node.tag.endswith(":null") else node.value.strip(), where, self.folder)

    def mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Given]:
        merged: dict[str, Given] = {}
        own: dict[str, Given] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise InputError(f"{self.where(key_node)}: a key must be a word, such as tokens.")
            key, value = _spelling(key_node.value), self.convert(value_node, key_node, depth + 1)
            if key == "<<":
                for parent in value.content if isinstance(value.content, list) else [value]:
                    if not isinstance(parent.content, dict):
                        raise value.error("'<<' takes an alias of a mapping.")
                    merged = parent.content | merged
            elif key in own:
                raise value.error(f"'{key}' is given twice (first at {own[key].where}). Keep one, or use a list.")
            else:
                own[key] = value
        return merged | own
