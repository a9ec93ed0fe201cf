"""DeepGEMM's grouped GEMMs on a CPU. They assert what its source requires, and work in whole tiles as it does."""

import torch

__version__ = "2.5.0"
_alignment = 128


def set_pdl(enabled):
    pass


def set_mk_alignment_for_contiguous_layout(alignment):
    global _alignment
    _alignment = alignment


def _dense(a, b):
    if isinstance(a, torch.Tensor):
        assert a.dtype == b.dtype == torch.bfloat16
        return a.float(), b.float()
    (values, scales), (weights, blocks) = a, b
    assert values.dtype == weights.dtype == torch.float8_e4m3fn and scales.dtype == blocks.dtype == torch.float32
    assert scales.stride(-2) == 1 and scales.shape[-2] % 4 == 0, "the library would spend a launch to transpose them"
    weights = weights.float() * blocks.repeat_interleave(128, 1).repeat_interleave(128, 2)
    return values.float() * scales.repeat_interleave(128, -1), weights


def _contiguous(a, b, d, layout, use_psum_layout=False, expected_m_for_psum_layout=None):
    a, b = _dense(a, b)
    assert layout.dtype == torch.int32 and len(layout) == (len(b) if use_psum_layout else len(a))
    assert use_psum_layout or expected_m_for_psum_layout is None
    tiles, start = [], 0
    for expert, end in enumerate(layout.tolist() if use_psum_layout else []):
        assert end >= start
        tiles += [(first, expert) for first in range(start, end, _alignment)]
        start = -(-end // _alignment) * _alignment
    for first, expert in tiles if use_psum_layout else list(enumerate(layout.tolist()))[::_alignment]:
        assert first < len(a)
        d[first : first + _alignment] = a[first : first + _alignment] @ b[expert].T if expert >= 0 else torch.nan


def _masked(a, b, d, sizes, expected_m):
    a, b = _dense(a, b)
    assert len(a) == len(b) == len(sizes) and expected_m > 0 and a.shape[1] % (64 if expected_m <= 64 else 128) == 0
    for expert, size in enumerate(sizes.tolist()):
        assert size <= a.shape[1]
        d[expert, :size] = a[expert, :size] @ b[expert].T


m_grouped_bf16_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous = _contiguous
m_grouped_bf16_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked = _masked
