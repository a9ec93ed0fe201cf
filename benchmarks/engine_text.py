"""Does the built-in server give transformers' greedy text on a real model, plain and speculative?

Usage: engine_text.py [MODEL] [--tokens N]

In float32, with a plain loop as the experts' kernel, any other token is a fault. In bfloat16, as it is served, a near
tie may fall either way, for transformers too. So there its logits over the same text are held to transformers' float32
ones, and may be at most half again as far from them as transformers' own in bfloat16.
"""

import argparse
import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moebench.backends import builtin, torch_grouped
from moebench.backends.base import Layer
from moebench.engine.architecture import architecture_of
from moebench.engine.decoder import capacity_for
from moebench.engine.load import Options, assemble, load
from moebench.engine.model import Parts
from moebench.engine.ops import Ops, Rows
from moebench.engine.scheduler import Request, Scheduler
from moebench.engine.text import Text
from moebench.engine.weights import Stored
from moebench.formats.checkpoints.locate import fetch_model
from moebench.formats.detect import read_object
from moebench.formats.facts import format_named

CONTEXT, MOST_ERROR_RATIO = 256, 1.5
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Loop(Layer):
    """moebench's reference would decode the weights anew for every token, which takes a CPU seconds."""

    def __init__(self, experts, architecture):
        self.w1, self.w2, self.activate = experts.w1.dequantize(), experts.w2.dequantize(), experts.activate

    def __call__(self, x, weights, ids):
        out = torch.zeros_like(x := x.float())
        for expert in ids.unique().tolist():
            tokens, places = (ids == expert).nonzero(as_tuple=True)
            inner = self.activate(x[tokens] @ self.w1[expert].T)
            out[tokens] += inner @ self.w2[expert].T * weights[tokens, places, None]
        return out


def on_device(values):
    return torch.tensor(values, device=DEVICE)


def expectations(folder, talks, tokens):
    """transformers' prompts and replies, and the logits behind the replies in float32 and in bfloat16."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(DEVICE)
    pairs, exact = [], []
    for talk in talks:
        inputs = tokenizer.apply_chat_template(talk, add_generation_prompt=True, return_tensors="pt").to(DEVICE)
        options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
        made, prompt = model.generate(**inputs, max_new_tokens=tokens, **options), inputs["input_ids"][0].tolist()
        pairs.append((prompt, made.sequences[0, len(prompt) :].tolist()))
        exact += made.logits
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(DEVICE)
    rounded = [model(on_device([prompt + reply[:-1]])).logits[0, -len(reply) :] for prompt, reply in pairs]
    return pairs, torch.cat(exact), torch.cat(rounded)


def served_logits(folder, pairs):
    backend = builtin if DEVICE == "cuda" else torch_grouped
    model, slot, logits = load(Options(folder, context=CONTEXT), backend.load(None))[0].model, on_device([0]), []
    for prompt, reply in pairs:
        text = prompt + reply[:-1]
        states = model.stack(model.embed(on_device([text])), Rows(slot, on_device([range(len(text))]), slot))[0]
        logits.append(model.logits(states[-len(reply) :]))
    return torch.cat(logits)


def exact_decoder(folder, method):
    """The draft model is the model itself in bfloat16, so most of its drafts should be accepted."""
    architecture = architecture_of(read_object(folder / "config.json"))
    weights = Stored(folder, format_named("bf16"), torch.float32, DEVICE)
    parts = Parts(architecture, weights, Ops(), Loop, None, 1, capacity_for(CONTEXT, 3))
    return assemble(Options(folder, speculate=method, draft_model=folder), parts, CONTEXT)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=32)
    flags = parser.parse_args()
    torch.set_grad_enabled(False)
    folder = Path(flags.model) if Path(flags.model).is_dir() else fetch_model(flags.model, weights=True)
    lines = Path(__file__).with_name("prompts.jsonl").read_text().splitlines()
    talks, text = [json.loads(line)["messages"] for line in lines], Text(folder)
    pairs, exact, rounded = expectations(folder, talks, flags.tokens)
    assert [text.encode_chat(talk) for talk in talks] == [prompt for prompt, _ in pairs], "the prompts differ"

    errors = []
    for name, logits in (("transformers", rounded), ("built-in", served_logits(folder, pairs))):
        errors.append(((logits - exact).norm() / exact.norm()).item())
        alike = (logits.argmax(1) == exact.argmax(1)).sum()
        print(f"bfloat16, {name}: error {errors[-1]:.4f}, {alike} of {len(exact)} tokens as in float32", flush=True)
    failed = errors[1] > MOST_ERROR_RATIO * errors[0]
    for method in (None, "ngram", "draft"):
        requests = [Request(prompt, flags.tokens, stop_tokens=text.stop_tokens) for prompt, _ in pairs]
        replies = Scheduler(exact_decoder(folder, method)).complete(*requests)
        alike = sum(ours == theirs for ours, (_, theirs) in zip(replies, pairs, strict=True))
        decoded, accepted = sum(len(reply) - 1 for reply in replies), sum(request.accepted for request in requests)
        length = f"acceptance length {decoded / (decoded - accepted):.2f}"
        print(f"float32, {method or 'plain'}: {alike} of {len(pairs)} replies identical, {length}", flush=True)
        failed |= alike < len(pairs)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
