"""Takes secrets, user and host names and home paths out of text. Reports and stored runs get pasted in public."""

import getpass
import os
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

REDACTED = "<redacted>"
_SECRET_NAME = (
    r"[\w-]*(?:(?:secret|passw|credential|api[_-]?key|cookie)[\w-]*"
    r"|(?:token|(?<![a-z])(?:pass|pat|auth|authorization)|(?:access|private|license)[_-]key)(?![\w-]))"
)
_SECRET_FORMS = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}|sk-(?![a-z]+-[a-z]+-[a-z-]+\b)[\w-]{16,}"
    r"|AKIA[0-9A-Z]{16}|xox[abp]-[\w-]{10,}|eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]+)"
    r"|(?<=Bearer )[\w.~+/=-]{8,}|(?<=[Aa]uthorization: Basic )[\w+/=]{8,}"
    r"|(?<=://)[^/\s@]+(?=@)"
)
# A value after a secret's name. Short values are settings, and so are the numbers of a token, as in eos_token=151643.
_SECRET_ASSIGNMENT = re.compile(
    rf"""(?<![\w-]) (?P<lead>
        (?!(?:[\w-]*token)\W+\d+\b)
        (?: {_SECRET_NAME} ["']? (?: = | [ ]=[ ] | :(?=\w) | :[ ]?\[?(?=["']) )
          | [\w-]*_key [ ]?=[ ]? (?=["']?[\w+/-]{{20}})
          # In a comment or a log, where a plain word is more likely part of a sentence.
          | (?P<prose> (?:{_SECRET_NAME}|api[ ]key) (?::|[ ]is) [ ]+ (?=\S{{8}}) (?=\S+(?-i:[0-9A-Z]))
            | (?-i:(?=[A-Z_]+:)) {_SECRET_NAME} :[ ]+ | (?:-u|--user) [ ]+ [\w.@-]+: )
          # A flag in a command, or in a YAML list of any layout, which may be commented out.
          | (?=--){_SECRET_NAME} ["']?
            (?: ,? [ ]* (?:[ ]\#.*|\\)? \r?\n [\s\#]* (?:-[ ]+(?:[>|]-?\s+)?)? | ,[ ]* | [ ]+ ) (?!["']?-|\w+:\s)
        ) (?P<quote>["'])?
    ) (?P<value> (?(quote) [^\n"'<]{{6,}} | [^\s"',;&<]{{6,}} (?<![\]}}]) ) )""",
    re.IGNORECASE | re.VERBOSE,
)
_OTHER_HOMES = re.compile(r"(?<![\w.~-])/(?:home|Users)/[^/\s:'\"]+")
_INSTALL_ROOTS = re.compile(r"(?<![\w.>-])[~/][^\s:'\",]{0,500}/(?:site|dist)-packages/")
# Accounts and hosts with these names identify nobody, and the words mean something else in a report.
_COMMON = {"root", "user", "admin", "runner", "localhost", "base", "main", "test", "torch", "triton", "vllm", "cuda"}
_given_secrets: set[str] = set()
_given_hosts: set[str] = set()


def is_secret(name: str, value: str | None = None) -> bool:
    """Many a setting is called a key, so only a long one is taken for a secret."""
    long_key = name.lower().endswith("_key") and len(value or "") >= 16
    return long_key or re.fullmatch(_SECRET_NAME, name, re.IGNORECASE) is not None


def hide_values(variables: Mapping[str, str]) -> None:
    """Treats the secrets among these variables as those of the environment."""
    _given_secrets.update(value for name, value in variables.items() if is_secret(name, value) and len(value) >= 6)


def hide_named_secrets(text: str, is_command: bool = False) -> None:
    """Hides them in all other text too, since a server may print its arguments in any form.

    Outside a command, a plain word after a flag may just go on with a sentence.
    """
    values = (match["value"] for match in _SECRET_ASSIGNMENT.finditer(text) if not match["prose"])
    _given_secrets.update(value for value in values if is_command or not re.fullmatch(r"[A-Z]?[a-z_-]+\W?", value))


def hide_host(name: str) -> None:
    """For the host of a server's URL. Loopback identifies nobody."""
    if not re.fullmatch(r"localhost|127\.[\d.]+|0\.0\.0\.0|::1", name):
        _given_hosts.add(name)


def scrub_paths(text: str) -> str:
    """For names and settings, where a bare word that equals the user's name means something else."""
    home, user, _ = _identity()
    for secret in sorted(_given_secrets, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    text = _SECRET_FORMS.sub(REDACTED, text)
    for host in _given_hosts:  # a bare word, such as vllm, is a host only in a URL
        start = r"(?<![\w.-])" if re.search("[.:]", host) else "(?<=://)"
        text = re.sub(rf"{start}{re.escape(host)}(?![\w-]|\.\w)", "<host>", text, flags=re.IGNORECASE)
    if "/" not in text:
        return text
    if len(home) > 1:
        text = re.sub(rf"(?<![\w.-]){re.escape(home)}(?![\w.-])", "~", text)
    text = _OTHER_HOMES.sub("~", text)
    return re.sub(rf"(?<=/){re.escape(user)}(?=/)", "<user>", text) if user else text


def scrub(text: str) -> str:
    """For free text: errors, logs and commands."""
    _, user, hosts = _identity()
    text = _SECRET_ASSIGNMENT.sub(rf"\g<lead>{REDACTED}", scrub_paths(_INSTALL_ROOTS.sub("<site>/", text)))
    for word, stand_in in (*((host, "<host>") for host in hosts), (user, "<user>")):
        if word:
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(word)}(?![A-Za-z0-9])", stand_in, text)
    return text


@cache
def _identity() -> tuple[str, str, list[str]]:
    """The home folder, the user's name, and the host's long and short names."""
    hide_values(os.environ)
    home = user = ""
    with suppress(RuntimeError, KeyError, OSError):  # containers may run as an account without a name
        home = str(Path.home())
        user = getpass.getuser()
    host = socket.gethostname()

    def telling(name: str) -> str:
        return name if len(name) >= 3 and name.lower() not in _COMMON else ""

    return home, telling(user), [telling(host), telling(host.partition(".")[0])]
