"""Does the built-in server give transformers' greedy text on a real model, plain and speculative?

Usage: engine_text.py [MODEL] [--tokens N] [--dtype float32|bfloat16]

In float32, with the reference as the experts' kernel, any difference is a fault. In bfloat16 the server runs as it is
served, and rounds elsewhere than transformers, so a near tie may fall the other way: a parting counts as a fault if
transformers' own logits for the two tokens are more than TIE_STEPS steps of bfloat16 apart.
"""

import argparse
import json
import math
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
from moebench.engine.ops import Ops
from moebench.engine.scheduler import Request, Scheduler
from moebench.engine.text import Text
from moebench.engine.weights import Stored
from moebench.formats.checkpoints.locate import fetch_model
from moebench.formats.facts import format_named
from moebench.layer.reference import reference

TIE_STEPS, CONTEXT = 2, 512
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Reference(Layer):
    def __init__(self, experts, architecture):
        self.experts = experts

    def __call__(self, x, weights, ids):
        return reference(self.experts, x, weights, ids, None)


def expectations(folder, talks, tokens, dtype):
    """For each talk: the prompt, the reply, and the logits behind each of its tokens."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE)
    for talk in talks:
        inputs = tokenizer.apply_chat_template(talk, add_generation_prompt=True, return_tensors="pt").to(DEVICE)
        options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
        made, prompt = model.generate(**inputs, max_new_tokens=tokens, **options), inputs["input_ids"][0].tolist()
        yield prompt, made.sequences[0, len(prompt) :].tolist(), torch.cat(made.logits).cpu()


def decoder_for(folder, dtype, method):
    """The draft model is the model itself, so nearly every draft should be accepted."""
    options = Options(
        folder, timing="graph" if DEVICE == "cuda" else "eager", context=CONTEXT, speculate=method, draft_model=folder
    )
    if dtype == torch.bfloat16:
        return load(options, (builtin if DEVICE == "cuda" else torch_grouped).load(None))[0]
    architecture = architecture_of(json.loads((folder / "config.json").read_text()))
    weights = Stored(folder, format_named("bf16"), dtype, DEVICE)
    return assemble(options, Parts(architecture, weights, Ops(), Reference, None, 1, capacity_for(CONTEXT, 3)), CONTEXT)


def parting(reply, expected, logits):
    """Where the two first differ, and by how many steps of bfloat16 transformers preferred its own token."""
    for index, (ours, theirs) in enumerate(zip(reply, expected, strict=False)):
        if ours != theirs:
            best = logits[index, theirs].item()
            return index, (best - logits[index, ours].item()) / 2 ** (math.floor(math.log2(abs(best))) - 7)
    return None


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16")
    flags = parser.parse_args()
    torch.set_grad_enabled(False)
    folder = Path(flags.model) if Path(flags.model).is_dir() else fetch_model(flags.model, weights=True)
    talks = [
        json.loads(line)["messages"] for line in Path(__file__).with_name("prompts.jsonl").read_text().splitlines()
    ]
    dtype, text, faults = getattr(torch, flags.dtype), Text(folder), 0
    expected = list(expectations(folder, talks, flags.tokens, dtype))
    assert [text.encode_chat(talk) for talk in talks] == [prompt for prompt, _, _ in expected], "the prompts differ"
    for method in (None, "ngram", "draft"):
        requests = [Request(prompt, flags.tokens, stop_tokens=text.stop_tokens) for prompt, _, _ in expected]
        replies = Scheduler(decoder_for(folder, dtype, method)).complete(*requests)
        partings = [
            found for ours, (_, *theirs) in zip(replies, expected, strict=True) if (found := parting(ours, *theirs))
        ]
        faults += sum(dtype == torch.float32 or steps > TIE_STEPS for _, steps in partings)
        decoded, accepted = sum(len(reply) - 1 for reply in replies), sum(request.accepted for request in requests)
        print(
            f"{method or 'plain'}: {len(talks) - len(partings)} of {len(talks)} replies identical, "
            f"{decoded + len(talks)} tokens, acceptance length {decoded / (decoded - accepted):.2f}",
            *(f"parts at token {index}, by {steps:.3g} steps" for index, steps in partings),
            sep="; ", flush=True,
        )  # fmt: skip
    sys.exit(int(faults > 0))


if __name__ == "__main__":
    main()
