"""The key `scope`, and the keys that describe a block."""

from collections.abc import Mapping
from typing import Any

from moebench.formats.block_config import ModelBlock
from moebench.scenario.models import ModelFacts
from moebench.scenario.reader import Given
from moebench.specs import BLOCK_KEYS, block_config

BLOCK_SIZES = ("expert_groups", "top_groups", "shared_intermediate", "model_hidden")
# Each key, its value without the other one, and that other key with the value that means there is none.
_DEPENDENT = (
    ("top_groups", 1, "expert_groups", 1),
    ("shared_gate", False, "shared_intermediate", 0),
    ("latent_norm", False, "model_hidden", 0),
)


def find_block(
    model: ModelFacts, real_weights: bool, layer: int | None, scope: str, values: Mapping[str, Given]
) -> ModelBlock:
    if scope != "block":
        if key := next((key for key in BLOCK_KEYS if key in values), None):
            raise values[key].error(f"{key} describes the block around the experts. Set scope: block, or remove it.")
        return ModelBlock()
    block = model.block(real_weights, layer)
    if unset := [key for key in block.doubts if key not in values]:
        doubt = block.doubts[unset[0]]
        keys = ", ".join(key for key in unset if block.doubts[key] == doubt)
        remedy = f"Use scope: experts, or describe the block yourself: set {keys}."
        raise values["model"].error(f"{model.file or model.label} {doubt}. {remedy}")
    return block


def settled_block(whole: Mapping[str, Any], values: Mapping[str, Given]) -> dict[str, Any]:
    """A part that the scenario turns off takes the model's keys for it along."""
    settled = {}
    for key, alone, needed, off in _DEPENDENT:
        if whole[needed] == off and whole[key] != alone:
            if key in values and needed not in values:
                raise values[key].error(f"{key} needs {needed}. Set that too, or remove {key}.")
            settled[key] = alone
    return settled


def block_misfit(whole: Mapping[str, Any]) -> str | None:
    """Why the block of this whole layer cannot exist, or cannot be checked."""
    if whole["scope"] != "block":
        return None
    block, experts, top_k = block_config(whole), whole["experts"], whole["top_k"]
    width, (size, rest) = block.model_hidden or whole["hidden"], divmod(experts, block.expert_groups)
    if whole["padding"]:
        return "a block's router chooses experts for every token, so it has no padding"
    if block.top_groups > block.expert_groups:
        return f"top_groups {block.top_groups} exceeds expert_groups {block.expert_groups}"
    if rest or (block.expert_groups > 1 and size < block.scoring_members):
        return f"{experts} experts make no {block.expert_groups} equal groups of {block.scoring_members} or more"
    if block.top_groups * size < top_k:
        return f"top_groups {block.top_groups} leaves {block.top_groups * size} experts, fewer than top_k {top_k}"
    if width % 2 or width < 2 * experts:
        return f"a block needs hidden states of an even width of at least twice its {experts} experts, not {width}"
    return None
