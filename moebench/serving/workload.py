"""The requests of a case. They depend on its name and keys alone, so both sides and every launch get the same."""

import random
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

from moebench.serving import images
from moebench.serving.prompts import Prompt, read_prompts
from moebench.specs import ServingSpec

Form = Literal["ids", "text", "chat"]
PATHS = {"ids": "/v1/completions", "text": "/v1/completions", "chat": "/v1/chat/completions"}
TOKEN_IDS = range(300, 8000)  # past the special and byte tokens, and within any real vocabulary
TEMPLATE_TOKENS, IMAGE_TOKENS = 256, 16_384  # that a chat template may add, and an image of unknown size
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
    spec: ServingSpec  # its prompts and image are paths of this machine

    @property
    def forms(self) -> list[Form]:
        """The most exact first. A later one is used if the server refuses the earlier."""
        if self.spec.endpoint == "completions":
            return ["text"] if self.spec.prompts else ["ids", "text"]
        return (
            ["chat"]
            if self.spec.prompts or self.spec.image or self.spec.endpoint == "chat"
            else ["ids", "text", "chat"]
        )

    @property
    def most_at_once(self) -> int:
        most = max(self.spec.requests, self.spec.warmup)
        return min(self.spec.concurrency or most, most)

    @property
    def is_serial(self) -> bool:
        """Each request has the server to itself."""
        return self.spec.concurrency == 1 and self.spec.request_rate is None

    @property
    def most_tokens(self) -> int:
        """Of one request with its reply, at most: a token holds at least a byte."""
        spec = self.spec
        prompts = read_prompts(spec.prompts, spec.requests) if spec.prompts else ()
        longest = max((len(str(prompt.turns).encode()) for prompt in prompts), default=spec.input_tokens or 0)
        size = images.size_of(spec.image) if spec.image else None
        image = (
            size[0] * size[1] // 14**2 + 256
            if size
            else IMAGE_TOKENS * bool(spec.image or any(p.image for p in prompts))
        )
        return spec.system_tokens + longest + image + TEMPLATE_TOKENS + spec.output_tokens

    def further(self, form: Form, number: int, tokens: int) -> Request:
        """As long as one of the timed prompts, but with a start of its own, which no cache can know."""
        request = self._request(form, number % self.spec.requests, further=number)
        return Request(request.body | {"max_tokens": tokens})

    def timed(self, form: Form) -> list[Request]:
        return [self._request(form, index) for index in range(self.spec.requests)]

    def warming(self, form: Form) -> list[Request]:
        """Like the timed requests, but none starts as one of those does, the system prompt aside."""
        return [self._request(form, index, warming=True) for index in range(self.spec.warmup)]

    def arrivals(self) -> list[float]:
        """Of a Poisson process, in seconds."""
        if self.spec.request_rate is None:
            return []
        draw = self._draw("arrivals")
        return list(
            accumulate((draw.expovariate(self.spec.request_rate) for _ in range(self.spec.requests - 1)), initial=0.0)
        )

    def _request(self, form: Form, index: int, warming: bool = False, further: int | None = None) -> Request:
        """`further` numbers the requests that follow the timed ones."""
        body: dict[str, Any] = {
            "max_tokens": self._length(self.spec.fewest_output_tokens, self.spec.output_tokens, "output", index),
            "temperature": self.spec.temperature,
            "seed": (self.spec.seed + index) % 2**31,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        body |= {"ignore_eos": True} if self.spec.ignore_eos else {}
        draw, shared = self._draw(index, warming if further is None else f"further {further}"), self._draw("system")
        length = self._length(self.spec.fewest_input_tokens, self.spec.input_tokens or 0, "input", index)
        if form == "ids":
            system_ids = shared.choices(TOKEN_IDS, k=self.spec.system_tokens)
            return Request(body | {"prompt": system_ids + draw.choices(TOKEN_IDS, k=length)})
        prompt = self._prompt(index, length, draw, warming, further)
        turns = list(prompt.turns)
        if self.spec.system_tokens:
            own = [turns.pop(0)[1]] if turns[0][0] == "system" else []
            turns.insert(0, ("system", " ".join([*shared.choices(WORDS, k=self.spec.system_tokens), *own])))
        if form == "text":
            return Request(body | {"prompt": " ".join(text for _, text in turns)}, prompt.answer)
        messages: list[dict[str, Any]] = [{"role": role, "content": text} for role, text in turns]
        if image := prompt.image or self._image(draw):
            parts = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": turns[-1][1]}]
            messages[-1]["content"] = parts
        return Request(body | {"messages": messages}, prompt.answer)

    def _prompt(self, index: int, length: int, draw: random.Random, warming: bool, further: int | None) -> Prompt:
        if self.spec.prompts is None:
            return Prompt((("user", " ".join(draw.choices(WORDS, k=length))),))
        prompts = read_prompts(self.spec.prompts, self.spec.requests)
        prompt = prompts[index % len(prompts)]
        if further is not None:
            turns = list(prompt.turns)
            first = next((place for place, (role, _) in enumerate(turns) if role != "system"), 0)
            role, text = turns[first]
            turns[first] = role, f"{further}. {text}"
            return Prompt(tuple(turns), prompt.image)
        if not warming:
            return prompt
        return Prompt(tuple((role, f"Warm-up. {text}") for role, text in prompt.turns), prompt.image)

    def _length(self, fewest: int | None, most: int, *purpose: object) -> int:
        return self._draw(*purpose).randint(fewest, most) if fewest else most

    def _image(self, draw: random.Random) -> str | None:
        if self.spec.image is None:
            return None
        size = images.size_of(self.spec.image)
        return images.generated(size, draw) if size else images.from_file(Path(self.spec.image))

    def _draw(self, *purpose: object) -> random.Random:
        """The name takes part, so that cases which share a launch share no prefix."""
        return random.Random(repr((self.name, self.spec.seed, purpose)))
