"""Prompt files shaped like GSM8K, AIME, MMStar or ShareGPT."""

import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from moebench.errors import InputError, suggest
from moebench.serving import images
from moebench.serving.answers import expected_answer
from moebench.serving.tables import Columns, read_rows

ON_THE_HUB = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)/(.+)")
_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)")
_TEXT = ("prompt", "question", "problem", "instruction", "query", "input", "text")
_CHAT = ("messages", "conversations", "conversation")
_ANSWER = ("answer", "final_answer", "expected_answer", "ground_truth", "target", "label")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_LETTERS = "ABCDEFGHIJ"
_IMAGES = re.compile(r"images|image_\d+")


@dataclass(frozen=True)
class Prompt:
    turns: tuple[tuple[str, str], ...]  # role and text; the user's is last
    image: str | None = None  # a data URL
    answer: str | None = None


@lru_cache(maxsize=16)
def read_prompts(source: str, most: int) -> tuple[Prompt, ...]:
    """The first prompts of a file. It is read once, so that editing it during a run cannot part the sides."""
    path = _download(*match.groups()) if (match := ON_THE_HUB.fullmatch(source)) else Path(source)
    rows = read_rows(path, Columns(lambda name: _key(name) in _TEXT, lambda name: _key(name) in _ANSWER))
    prompts = tuple(islice(filter(None, (_prompt(where, row, path.parent) for where, row in rows)), most))
    if not prompts:
        raise InputError(f'{path}: holds no prompt. Add a line such as {{"prompt": "What is 2 + 2?"}}.')
    return prompts


def _prompt(where: str, row: object, folder: Path) -> Prompt | None:
    written = row if isinstance(row, dict) else {"prompt": row}
    cells = {_key(key): value for key, value in written.items()}
    if twice := [key for key in (*_CHAT, *_TEXT, *_ANSWER) if len(cells) < len(written) and _count(key, written) > 1]:
        raise InputError(f"{where}: '{twice[0]}' is given twice, in two spellings. Keep one.")
    filled = {key: value for key, value in cells.items() if value is not None and str(value).strip()}
    content = next((filled[key] for key in (*_CHAT, *_TEXT) if key in filled), None)
    try:
        if isinstance(content, list):
            turns = _conversation(content, "messages" in filled or not filled.keys() & _CHAT)
        elif isinstance(content, str):
            turns = _question(content, filled)
        elif key := next((key for key in (*_CHAT, *_TEXT) if key in cells), None):
            raise InputError(f"'{key}' holds no text. Fill it in, or remove the row.")
        else:
            raise InputError(f"no prompt among {', '.join(cells)}. Give text as 'prompt', 'question' or 'problem'.")
        image = _image(filled, folder)
        answer = _answer(filled)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    return Prompt(tuple(turns), image, answer) if turns else None


def _question(content: str, cells: dict[str, Any]) -> list[tuple[str, str]]:
    """With what Alpaca, Dolly, LongBench and their like keep in other columns."""
    texts = {key: value.strip() for key, value in cells.items() if isinstance(value, str)}
    material = texts.get("input") if content is cells.get("instruction") else None
    context = texts.get("context", "")
    parts = [None if context in content else context, content.strip(), material, *_choices(cells)]
    system = [("system", texts[key]) for key in ("system", "system_prompt") if key in texts]
    return [*system[:1], ("user", "\n".join(filter(None, parts)))]


def _image(cells: dict[str, Any], folder: Path) -> str | None:
    values = [cells["image"]] if "image" in cells else [cells[key] for key in cells if _IMAGES.fullmatch(key)]
    found = [each for value in values for each in (value if isinstance(value, list) else [value])]
    if len(found) > 1:
        raise InputError(f"it has {len(found)} images, and a request takes one. Remove the row, or keep one image.")
    return images.from_cell(found[0], folder) if found else None


def _conversation(messages: list[Any], whole: bool) -> list[tuple[str, str]]:
    """A recorded ShareGPT talk gives its first question, as in other benchmarks; `messages` go up to their last."""
    turns = []
    for message in messages:
        cells = {_key(key): value for key, value in message.items()} if isinstance(message, dict) else {}
        role, text = _key(cells.get("role") or cells.get("from") or ""), cells.get("content", cells.get("value"))
        if not (role and isinstance(text, str)):
            raise InputError("a turn should have 'role' and 'content', or 'from' and 'value', with plain text.")
        if _ROLES.get(role, role) not in _KNOWN_ROLES:
            raise InputError(f"unknown role '{role}'. {suggest(role, [*_KNOWN_ROLES, *_ROLES])}")
        turns.append((_ROLES.get(role, role), text.strip()))
    asked = [index for index, (role, _) in enumerate(turns) if role == "user"]
    if not asked:
        return []  # ShareGPT has such talks
    return turns[: asked[-1] + 1] if whole else [*(t for t in turns[: asked[0]] if t[0] == "system"), turns[asked[0]]]


def _choices(cells: dict[str, Any]) -> list[str]:
    listed = cells.get("choices") or cells.get("options")
    if isinstance(listed, dict):  # ARC's lists of texts and labels, or a text for each letter
        return _choices({"choices": listed["text"]} if "text" in listed else {_key(k): v for k, v in listed.items()})
    if isinstance(listed, str):
        if str(cells.get("answer")).strip().isdigit():
            raise InputError("its choices are one text, so a number cannot name the answer. Give its letter.")
        return [listed.strip()]
    if isinstance(listed, list):
        if len(listed) > len(_LETTERS):
            raise InputError(f"it has more than {len(_LETTERS)} choices. Write them into the question.")
        return [f"{letter}. {choice}" for letter, choice in zip(_LETTERS, listed, strict=False)]
    columns = [f"{letter}. {cells[letter.lower()]}" for letter in _LETTERS if letter.lower() in cells]
    return columns if len(columns) > 1 else []


def _answer(cells: dict[str, Any]) -> str | None:
    answer = next((cells[key] for key in _ANSWER if key in cells), None)
    if type(answer) is int and isinstance(cells.get("choices"), list) and 0 <= answer < len(_LETTERS):
        return _LETTERS[answer]
    if not isinstance(answer, str | int | float) or str(answer).strip() in ("nan", "NaN"):  # pandas' missing value
        return None
    if _SPREADSHEET_ERROR.fullmatch(str(answer).strip()):
        raise InputError(f"the answer is the spreadsheet error {answer}. Mend or empty the cell.")
    return expected_answer(str(answer).replace("−", "-"))


def _count(key: str, row: dict[Any, Any]) -> int:
    return sum(_key(name) == key for name in row)


def _key(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def _download(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download  # slow to import

    try:
        return Path(hf_hub_download(repository, file, repo_type="dataset"))
    except Exception as error:  # the hub client raises its own, its HTTP library's and OS errors
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(f"the hub gave no {file} for {repository}: {cause} Give `prompts` a local file.") from None
