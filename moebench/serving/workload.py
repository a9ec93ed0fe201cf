"""The requests of a case. They depend on its name and keys alone, so both sides and every launch get the same."""

import random
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

from moebench.serving import images
from moebench.serving.prompts import Prompt, read_prompts

Form = Literal["ids", "text", "chat"]
PATHS = {"ids": "/v1/completions", "text": "/v1/completions", "chat": "/v1/chat/completions"}
TOKEN_IDS = range(300, 8000)  # past the special and byte tokens, and within any real vocabulary
# Each is one token, with or without a space before it, in the usual vocabularies.
WORDS = (  # noqa: SIM905
    "the and for with from that this have not are was can all one two time day year way man world life hand part "
    "place case work point number group water light line name house book word side head state power game end city "
    "team body back level door art war result change air force order field table value form data model test list"
).split()


@dataclass(frozen=True)
class Request:
    body: dict[str, Any]  # without the model and the server's own fields
    answer: str | None = None


@dataclass(frozen=True)
class Workload:
    name: str
    input_tokens: int | None = 128
    output_tokens: int = 128
    system_tokens: int = 0
    requests: int = 8
    warmup: int = 2
    concurrency: int | None = 1  # None is no limit
    request_rate: float | None = None
    temperature: float = 0.0
    ignore_eos: bool = True
    seed: int = 0
    prompts: str | None = None
    image: str | None = None  # a size or a path
    endpoint: str | None = None

    @property
    def forms(self) -> list[Form]:
        """The most exact first. A later one is used if the server refuses the earlier."""
        if self.endpoint == "completions":
            return ["text"] if self.prompts else ["ids", "text"]
        return ["chat"] if self.prompts or self.image or self.endpoint == "chat" else ["ids", "text", "chat"]

    def timed(self, form: Form) -> list[Request]:
        return [self._request(form, index, warming=False) for index in range(self.requests)]

    def warming(self, form: Form) -> list[Request]:
        """Like the timed requests, but none starts as one of those does, the system prompt aside."""
        return [self._request(form, index, warming=True) for index in range(self.warmup)]

    def arrivals(self) -> list[float]:
        """Of a Poisson process, in seconds."""
        if self.request_rate is None:
            return []
        draw = self._draw("arrivals")
        return list(accumulate((draw.expovariate(self.request_rate) for _ in range(self.requests - 1)), initial=0.0))

    def _request(self, form: Form, index: int, warming: bool) -> Request:
        body: dict[str, Any] = {
            "max_tokens": self.output_tokens,
            "temperature": self.temperature,
            "seed": (self.seed + index) % 2**31,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        body |= {"ignore_eos": True} if self.ignore_eos else {}
        draw, shared = self._draw(index, warming), self._draw("system")
        if form == "ids":
            system_ids = shared.choices(TOKEN_IDS, k=self.system_tokens)
            return Request(body | {"prompt": system_ids + draw.choices(TOKEN_IDS, k=self.input_tokens or 0)})
        prompt = self._prompt(index, warming, draw)
        turns = list(prompt.turns)
        if self.system_tokens:
            own = [turns.pop(0)[1]] if turns[0][0] == "system" else []
            turns.insert(0, ("system", " ".join([*shared.choices(WORDS, k=self.system_tokens), *own])))
        if form == "text":
            return Request(body | {"prompt": " ".join(text for _, text in turns)}, prompt.answer)
        messages: list[dict[str, Any]] = [{"role": role, "content": text} for role, text in turns]
        if image := prompt.image or self._image(draw):
            parts = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": turns[-1][1]}]
            messages[-1]["content"] = parts
        return Request(body | {"messages": messages}, prompt.answer)

    def _prompt(self, index: int, warming: bool, draw: random.Random) -> Prompt:
        if self.prompts is None:
            return Prompt((("user", " ".join(draw.choices(WORDS, k=self.input_tokens or 0))),))
        prompts = read_prompts(self.prompts, self.requests)
        prompt = prompts[index % len(prompts)]
        if not warming:
            return prompt
        return Prompt(tuple((role, f"Warm-up. {text}") for role, text in prompt.turns), prompt.image)

    def _image(self, draw: random.Random) -> str | None:
        if self.image is None:
            return None
        size = images.size_of(self.image)
        return images.generated(size, draw) if size else images.from_file(Path(self.image))

    def _draw(self, *purpose: object) -> random.Random:
        """The name takes part, so that cases which share a launch share no prefix."""
        return random.Random(repr((self.name, self.seed, purpose)))
