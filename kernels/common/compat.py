"""The one file that knows which Triton version renamed what."""

from typing import Any

import triton
from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.runtime.jit import DependenciesFinder

_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))


def _hash_callee_first(finder: Any, callee: Any, update: Any = DependenciesFinder._update_hash) -> None:
    """3.6 reads a callee's constants before it has looked for them, so a kernel's cache key depends on which kernels
    the process hashed earlier, and what another process built is missed. Other people's kernels keep their keys."""
    if finder.globals.get("__name__", "").startswith("warptune."):
        _ = callee.cache_key
    update(finder, callee)


if _VERSION < (3, 8):
    DependenciesFinder._update_hash = _hash_callee_first

tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
barrier = getattr(gl, "barrier", None) or gl.thread_barrier


@gl._core.builtin
def _tma_add(target: Any, corner: Any, buffer: Any, _semantic: Any = None) -> None:
    """3.6 has the instruction, and no name for it in Gluon."""
    corner = _semantic._convert_to_ir_values(corner, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, target.handle, corner, buffer.handle)


tma_add = getattr(tma, "async_atomic_add", _tma_add)

# Every launch of ours passes these options, as from 3.10 Triton forms fused multiply-adds only on request.
FP_FUSION = {"enable_fp_fusion": True}

# 3.6 has no block-scaled MMA for a pair of CTAs. From 3.9 the compiler is known to synchronise their start and end.
HAS_CTA_PAIRS = _VERSION >= (3, 9)
allocate_cluster_barriers: Any = getattr(blackwell.mbarrier, "allocate_mbarrier", None)
_registers_by_parts: Any = getattr(blackwell, "get_tmem_reg_layout", None)
_HAS_PUBLIC_REINTERPRET = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))
# From 3.8 tensor memory is reinterpreted whole and then sliced; before, the other way round.
_REINTERPRETS_WHOLE = gl.constexpr(_VERSION >= (3, 8))


@gluon.jit
def reinterpret_shared(buffer, DTYPE: gl.constexpr, SHAPE: gl.constexpr, LAYOUT: gl.constexpr):
    """It serves tensor memory too."""
    if _HAS_PUBLIC_REINTERPRET:
        return buffer.reinterpret(DTYPE, SHAPE, LAYOUT)
    else:
        return buffer._reinterpret(DTYPE, SHAPE, LAYOUT)


@gluon.constexpr_function
def tensor_memory_registers(held, warps):
    """The layout in which so many warps read tensor memory of the type `held`."""
    if _registers_by_parts is None:
        return held.get_reg_layout(num_warps=warps)
    return _registers_by_parts(held.element_ty, held.shape, held.layout, warps)


@gluon.jit
def narrower_view(held, DTYPE: gl.constexpr):
    """The first half of a float32 matrix in tensor memory, as a packed 16-bit matrix of the same shape."""
    ROWS: gl.constexpr = held.shape[0]
    COLUMNS: gl.constexpr = held.shape[1]
    layout: gl.constexpr = blackwell.TensorMemoryLayout((ROWS, COLUMNS), 1)
    if _REINTERPRETS_WHOLE:
        return reinterpret_shared(held, DTYPE, [ROWS, 2 * COLUMNS], layout).slice(0, COLUMNS)
    else:
        return held.slice(0, COLUMNS // 2)._reinterpret(DTYPE, [ROWS, COLUMNS], layout)
