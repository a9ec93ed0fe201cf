"""A model's tokenizer, chat template and end tokens."""

from collections.abc import Callable
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from moebench.errors import InputError
from moebench.files import read_text
from moebench.formats.detect import read_object


class Text:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        source = read_text(folder / "tokenizer.json", limit_mib=256)
        try:
            tokenizer: Any = Tokenizer.from_str(source)
        except Exception as error:  # tokenizers has no class of its own
            raise InputError(f"{folder / 'tokenizer.json'} is no tokenizer ({error}). Download it again.") from None
        self._is_compiled = hasattr(tokenizer, "compile")  # from tokenizers 1.0 on; the side's interpreter decides
        if self._is_compiled:
            tokenizer.truncation = tokenizer.padding = None
        else:
            tokenizer.no_truncation()
            tokenizer.no_padding()
        self._tokenizer = tokenizer.compile() if self._is_compiled else tokenizer
        ends = self._optional("generation_config.json").get("eos_token_id")
        ends = self._optional("config.json").get("eos_token_id") if ends is None else ends
        self.stop_tokens = frozenset(end for end in (ends if isinstance(ends, list) else [ends]) if type(end) is int)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        from jinja2 import TemplateError

        try:
            return self.encode(self._template.render(messages=messages, add_generation_prompt=True), False)
        except TemplateError as error:
            raise InputError(f"the model's chat template failed: {error}") from None

    def decoder(self) -> Callable[[list[int]], str]:
        """Gives the text of each run of tokens in turn, and holds back half a character."""
        if self._is_compiled:
            step = self._tokenizer.decode_stream(skip_special_tokens=True).step
        else:
            step = partial(DecodeStream(skip_special_tokens=True).step, self._tokenizer)
        return lambda tokens: "".join(step(token) or "" for token in tokens)

    @cached_property
    def _template(self) -> Any:
        from jinja2.sandbox import ImmutableSandboxedEnvironment  # torch brings it

        def refuse(message: str) -> NoReturn:
            raise InputError(f"the model's chat template refuses the messages: {message}")

        config, file = self._optional("tokenizer_config.json"), self._folder / "chat_template.jinja"
        source = read_text(file, limit_mib=4) if file.is_file() else config.get("chat_template")
        if not isinstance(source, str):
            raise InputError("the model has no chat template. Set 'endpoint: completions'.")
        special = {key: value for key, value in config.items() if key.endswith("_token") and value}
        names = {key: value["content"] if isinstance(value, dict) else value for key, value in special.items()}
        names |= {"raise_exception": refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
        options: dict[str, Any] = {
            "trim_blocks": True,
            "lstrip_blocks": True,
            "extensions": ["jinja2.ext.loopcontrols"],
        }
        return ImmutableSandboxedEnvironment(**options).from_string(source, names)

    def _optional(self, name: str) -> dict[str, Any]:
        return read_object(self._folder / name) if (self._folder / name).is_file() else {}
