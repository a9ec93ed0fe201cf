def e8m0_shuffle(scales):
    assert scales.ndim == 2
    return scales.flip(1)
