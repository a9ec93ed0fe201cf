"""From the body of an OpenAI request to a `Request`. What the engine would not honour is refused, never ignored."""

import secrets
from typing import Any

from moebench.engine.architecture import ELSEWHERE
from moebench.engine.scheduler import Request
from moebench.engine.text import Text
from moebench.errors import InputError

_NEUTRAL: dict[str, tuple[object, ...]] = {  # the values that ask for nothing, beside null
    **dict.fromkeys(("n", "best_of", "top_p", "repetition_penalty"), (1,)),
    **dict.fromkeys(("min_p", "presence_penalty", "frequency_penalty", "min_tokens", "echo"), (0,)),
    **dict.fromkeys(("stop", "stop_token_ids", "logit_bias", "tools", "response_format"), ("", [], {})),
    "logprobs": (False,),
    "top_k": (0, -1),
}


def read_request(body: object, is_chat: bool, text: Text, vocabulary: int, context: int) -> Request:
    if not isinstance(body, dict):
        raise InputError("the request's body should be a JSON object.")
    if key := next((key for key, neutral in _NEUTRAL.items() if body.get(key) not in (None, *neutral)), None):
        raise InputError(f"the built-in server has no '{key}'. Leave it out, or {ELSEWHERE}.")
    prompt = text.encode_chat(_messages(body.get("messages"))) if is_chat else _prompt(body.get("prompt"), text)
    if not prompt or not 0 <= min(prompt) <= max(prompt) < vocabulary:
        raise InputError(f"a prompt needs one or more tokens, with ids from 0 to {vocabulary - 1}.")
    limit = "max_tokens" if body.get("max_completion_tokens") is None else "max_completion_tokens"
    most_tokens = _number(body, limit, (int,), 1, 2**31, max(1, context - len(prompt)) if is_chat else 16)
    if len(prompt) + most_tokens > context:
        raise InputError(
            f"{len(prompt):,} tokens in and {most_tokens:,} out exceed the context of {context:,}. "
            "Ask for fewer, or add 'server_args: [--context, N]' if the model allows more."
        )
    return Request(
        prompt,
        most_tokens,
        _number(body, "temperature", (int, float), 0, 100, 1.0),
        _number(body, "seed", (int,), -(2**63), 2**64, secrets.randbits(32)),
        () if body.get("ignore_eos") else text.stop_tokens,
    )


def _number(body: dict[str, Any], key: str, kinds: tuple[type, ...], least: int, most: int, default: float) -> Any:
    value = default if body.get(key) is None else body[key]
    if type(value) not in kinds or not least <= value <= most:
        raise InputError(f"'{key}' should be a {'' if float in kinds else 'whole '}number from {least:,} to {most:,}.")
    return value


def _prompt(prompt: object, text: Text) -> list[int]:
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, str):
        return text.encode(_whole(prompt))
    if isinstance(prompt, list) and all(type(token) is int for token in prompt):
        return prompt
    raise InputError("'prompt' should be one text, or one list of token ids.")


def _messages(messages: object) -> list[dict[str, str]]:
    if not (isinstance(messages, list) and messages and all(isinstance(message, dict) for message in messages)):
        raise InputError("'messages' should be a list of objects with a role and content.")
    return [{"role": _whole(message.get("role")), "content": _content(message.get("content"))} for message in messages]


def _content(content: object) -> str:
    if not isinstance(content, list):
        return _whole(content)
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        raise InputError(f"the built-in server has no vision, and takes only text: {ELSEWHERE}.")
    return "\n".join(_whole(part.get("text")) for part in content)


def _whole(text: object) -> str:
    """JSON can hold half of a surrogate pair, which no tokenizer takes."""
    if not isinstance(text, str):
        raise InputError("each message needs a role and content, both as text.")
    return text.encode(errors="replace").decode()
