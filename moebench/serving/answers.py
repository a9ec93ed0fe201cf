"""Grades a reply against an expected answer: a number, a letter of a multiple choice, or a short text."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

_NUMBER = re.compile(r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+|/[1-9]\d*)?")
_FRACTION = re.compile(r"(?<!\d)\\[dt]?frac\s*\{(\d+)\}\s*\{(\d+)\}")
_BOXED = re.compile(r"\\boxed\s*\{((?:[^{}]|\{[^{}]*\})*)\}")
_ANNOUNCED = re.compile(r"(?:####|\banswer(?:\*\*)?(?: is\b:?|:))\s*(.+)", re.IGNORECASE)
_LETTER = re.compile(r"(?<![\w'\u2019\\-])(?![AI] [a-z](?<![AI] i))[A-J](?![\w'\u2019-])")  # not "A dog", "I see"


def expected_answer(cell: str) -> str:
    """GSM8K and MATH give a worked solution, which ends in the answer."""
    marked = _BOXED.findall(cell) or cell.split("####")
    answer = unicodedata.normalize("NFKC", marked[-1]).strip()
    if re.fullmatch(r"-?\d{1,3}( \d{3})+(\.\d+)?|-?\d+(\.\d+)?[eE][-+]?\d{1,2}", answer):  # as spreadsheets write
        return f"{Decimal(answer.replace(' ', '')):f}"
    return answer


def is_correct(reply: str, expected: str) -> bool:
    """The last boxed or announced answer counts; without one, the last number or the first letter of a choice."""
    final = reply.rpartition("</think>")[2]
    if "<think>" in final:
        return False  # cut off while thinking
    marked = _BOXED.findall(final) or _ANNOUNCED.findall(final)
    text = marked[-1] if marked else final
    if re.fullmatch(r"\(?[A-Ja-j]\)?", expected):
        letters = _LETTER.findall(text.upper() if len(text.strip()) <= 3 else text)
        return letters[:1] == [expected.strip("()").upper()]
    if _NUMBER.fullmatch(number := _without_latex(expected.removeprefix("$"))):
        numbers = _NUMBER.findall(_without_latex(text))
        return bool(numbers) and _value(numbers[0 if marked else -1]) == _value(number)
    return f" {_words(expected)} " in f" {_words(text)} "


def _without_latex(text: str) -> str:
    return _FRACTION.sub(r"\1/\2", text).replace("{,}", ",").replace("−", "-")


def _value(number: str) -> Fraction:
    above, _, below = number.replace(",", "").partition("/")
    return Fraction(Decimal(above)) / Fraction(Decimal(below or 1))


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold())) or text.strip()
