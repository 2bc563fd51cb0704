"""DeepGEMM's documented interface in plain PyTorch, with the layouts that it insists on."""

import torch

TILE = 128


def get_mk_alignment_for_contiguous_layout():
    return TILE


def get_mn_major_tma_aligned_tensor(scales):
    """Column-major, with each column on 16 bytes."""
    rows, columns = scales.shape
    return scales.new_empty(columns, rows + -rows % 4).T[:rows].copy_(scales)


def _activations(data, scales):
    assert data.dtype == torch.float8_e4m3fn
    assert data.stride(-1) == 1
    return data.float() * scales.repeat_interleave(TILE, -1)[..., : data.shape[-1]]


def _weights(data, scales):
    assert scales.is_contiguous()
    return _activations(data, scales.repeat_interleave(TILE, -2)[..., : data.shape[-2], :])


def bf16_gemm_nt(a, b, d, c=None, compiled_dims="nk"):
    d.copy_(a.float() @ b.float().T)


def fp8_gemm_nt(a, b, d, c=None, recipe=None, compiled_dims="nk", disable_ue8m0_cast=False):
    d.copy_(_activations(*a) @ _weights(*b).T)


def m_grouped_bf16_gemm_nt_contiguous(a, b, d, grouped_layout, compiled_dims="nk"):
    assert grouped_layout.dtype == torch.int32
    assert len(a) == len(d) == len(grouped_layout)
    for start in range(0, len(a), TILE):  # A tile's first row decides for all of it.
        if (expert := grouped_layout[start]) >= 0:
            d[start : start + TILE] = a[start : start + TILE].float() @ b[expert].float().T


def m_grouped_fp8_gemm_nt_contiguous(a, b, d, grouped_layout, compiled_dims="nk", disable_ue8m0_cast=False):
    m_grouped_bf16_gemm_nt_contiguous(_activations(*a), _weights(*b), d, grouped_layout)
