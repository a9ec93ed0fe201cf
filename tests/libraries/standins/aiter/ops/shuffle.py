import torch


def shuffle_weight(weights, layout):
    """Any order will do that the layer must undo. The mark is an attribute, which a later view would lose."""
    assert layout == (16, 16) and weights.is_contiguous()
    shuffled = weights.view(torch.uint8).flip(1).view(weights.dtype)
    shuffled.is_shuffled = True
    return shuffled
