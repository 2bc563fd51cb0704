"""The op `matmul`, and its gradient."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch

from warptune.errors import InvalidInput
from warptune.kernels.core.epilogue import Epilogue
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.matmul.problem import MatmulProblem
from warptune.kernels.matmul.reference import activated, finished
from warptune.kernels.matmul.tensors import Halves, Tensors
from warptune.records import Scalar
from warptune.runtime.lookup.resolver import registry
from warptune.runtime.ops.op import LaunchArguments, Op
from warptune.runtime.ops.operands import autocast, check, copied, dtype_name, has_rows, is_aligned

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    epilogue: str = "none",
    residual: torch.Tensor | None = None,
    scale: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    config: Mapping[str, Scalar] | None = None,
) -> torch.Tensor:
    """`epilogue(scale * (a @ b) + bias) + residual` for `a` [..., k] and `b` [k, n], with the best known config."""
    if torch._C._is_any_autocast_enabled():
        a, b, bias, residual = autocast(a), autocast(b), autocast(bias), residual if out_dtype else autocast(residual)
    return _OP((a, b, scale, bias, residual), (epilogue, out_dtype), config)[0]


def _outputs(tensors: Sequence[Any], epilogue: str, out_dtype: torch.dtype | None) -> list[torch.Tensor]:
    a, b, scale, bias, residual = tensors
    if a.dim() == 0 or b.dim() != 2 or a.shape[-1] != b.shape[0]:
        raise InvalidInput(f"matmul takes a [..., k] and b [k, n], not {list(a.shape)} and {list(b.shape)}")
    if a.dtype not in _DTYPES or b.dtype != a.dtype:
        raise InvalidInput(f"a and b must both be bfloat16, float16 or float32, not {a.dtype} and {b.dtype}")
    if (dtype := out_dtype or a.dtype) not in _DTYPES:
        raise InvalidInput(f"out_dtype must be torch's bfloat16, float16 or float32, not {dtype!r}", "out_dtype")
    parts = _placeholder_problem(epilogue).parts
    if b.shape[1] % parts:
        raise InvalidInput(f"b needs an even number of columns for {epilogue}: the gate's, then its partner's", "b")
    shape = *a.shape[:-1], b.shape[1] // parts
    check("bias", bias, b.shape[1:], a.dtype)
    check("residual", residual, shape, dtype)
    if scale is not None and (scale.numel() != 1 or scale.dtype != torch.float32):
        raise InvalidInput(f"scale must be one float32, not {list(scale.shape)} of {scale.dtype}", "scale")
    return [a.new_empty(shape, dtype=dtype)]


def _placeholder_problem(epilogue: str) -> MatmulProblem:
    """A problem that stands for this epilogue, where the sizes are symbolic or zero."""
    problem: Any = _parsed(epilogue)
    if problem.stores_itself or (problem.fused and type(problem.fused).inputs is not Epilogue.inputs):
        raise InvalidInput(f"{epilogue} has tensors of its own, which the op cannot pass to it", "epilogue")
    return problem  # type: ignore[no-any-return]


@lru_cache(maxsize=256)
def _parsed(epilogue: str) -> object:
    return parse_problem(registry().get("matmul"), {"m": 1, "n": 2, "k": 1, "epilogue": epilogue})


def _sized(epilogue: str, a: torch.Tensor, b: torch.Tensor) -> MatmulProblem:
    return _placeholder_problem(epilogue).model_copy(update={"m": a.shape[0], "n": b.shape[1], "k": b.shape[0]})


def _arrange(
    outputs: list[torch.Tensor], tensors: Sequence[Any], epilogue: str, out_dtype: torch.dtype | None
) -> LaunchArguments | None:
    if outputs[0].numel() == 0:
        return None
    (a, b, scale, bias, residual), out = tensors, outputs[0].view(-1, outputs[0].shape[-1])
    m, (k, n) = len(out), b.shape
    a, scale = a.reshape(m, k), None if scale is None else scale.view(1)
    bias = None if bias is None else _by_rows(bias)
    residual = None if residual is None else _by_rows(residual.reshape(out.shape))
    if k == 0:
        zeros = out.new_zeros(m, n, dtype=torch.float32)
        out.copy_(finished(_sized(epilogue, a, b), zeros, Tensors(out, a, b, scale, bias, residual)))
        return None
    # Where both would do, as for a single row, the layout is F.linear's.
    a_transposed, b_transposed = not has_rows(a) and has_rows(a.T), has_rows(b.T) or not has_rows(b)
    a_rows, b_rows = _by_rows(a.T if a_transposed else a), _by_rows(b.T if b_transposed else b)
    is_tf32 = a.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    fields: dict[str, Scalar] = {
        "m": m,
        "n": n,
        "k": k,
        "dtype": "tf32" if is_tf32 else dtype_name(a.dtype),
        "layout": "nt"[a_transposed] + "nt"[b_transposed],
        "epilogue": epilogue,
        "bias": bias is not None,
        "scale": scale is not None,
        "residual": residual is not None,
        "out_dtype": dtype_name(out.dtype),
        "aligned": is_aligned(a_rows) and is_aligned(b_rows),
    }
    operands = a_rows.T if a_transposed else a_rows, b_rows.T if b_transposed else b_rows
    return LaunchArguments(fields, out, (*operands, scale, bias, residual))


def _gated_outputs(tensors: Sequence[Any], epilogue: str) -> list[torch.Tensor]:
    a, gate, partner = tensors
    check("partner", partner, gate.shape, gate.dtype)
    if not _placeholder_problem(epilogue).gated or gate.stride() != partner.stride() or 0 in gate.shape:
        raise InvalidInput("gated_matmul takes a gated epilogue, and two matrices of one layout that are not empty")
    return _outputs((a, gate, None, None, None), "none", None)


def _arrange_gated(outputs: list[torch.Tensor], tensors: Sequence[Any], epilogue: str) -> LaunchArguments | None:
    a, *halves = tensors
    gate, partner = (_arrange(outputs, (a, half, None, None, None), epilogue, None) for half in halves)
    if gate is None or partner is None:
        return None
    fields = gate.fields | {
        "n": 2 * halves[0].shape[1],
        "aligned": gate.fields["aligned"] and partner.fields["aligned"],
    }
    return LaunchArguments(fields, gate.out, (gate.inputs[0], Halves(gate.inputs[1], partner.inputs[1]), *[None] * 3))


def _by_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if has_rows(tensor) else copied(tensor)


def _setup_context(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.epilogue = inputs[5]


def _backward(context: Any, gradients: list[torch.Tensor]) -> tuple[torch.Tensor | None, ...]:
    """The pre-activation was never stored, so it is recomputed."""
    (a, b, scale, bias), (grad_out,) = context.saved_tensors, gradients
    wants_a, wants_b, wants_scale, wants_bias, wants_residual = context.needs_input_grad[:5]
    rows = a.flatten(0, -2) if a.dim() > 1 else a[None]
    grad_sum, problem = grad_out.reshape(rows.shape[0], grad_out.shape[-1]), _sized(context.epilogue, rows, b)
    if problem.fused:
        pre_activation = matmul(rows, b, scale=scale, bias=bias, out_dtype=torch.float32)
        pull_back = torch.func.vjp(lambda values: activated(problem, values, Tensors(None, rows, b)), pre_activation)[1]
        (grad_sum,) = pull_back(grad_sum.float())
    grad = grad_sum.to(a.dtype)
    return (
        matmul(grad, b.T, scale=scale).view(a.shape) if wants_a else None,
        _gradient_of_b(rows, b, grad, scale) if wants_b else None,
        (grad_sum * matmul(rows, b, out_dtype=torch.float32)).sum().view(scale.shape) if wants_scale else None,
        grad_sum.sum(0).to(bias.dtype) if wants_bias else None,
        grad_out if wants_residual else None,
        *(None, None, None),
    )


def _gradient_of_b(
    a: torch.Tensor, b: torch.Tensor, grad_sum: torch.Tensor, scale: torch.Tensor | None
) -> torch.Tensor:
    """In b's own layout, or accumulating it would copy it."""
    return matmul(grad_sum.T, a, scale=scale).T if b.stride(0) == 1 else matmul(a.T, grad_sum, scale=scale)


_OP = Op(
    "matmul",
    "Tensor a, Tensor b, Tensor? scale, Tensor? bias, Tensor? residual, str epilogue, ScalarType? out_dtype",
    _outputs,
    _arrange,
)
torch.library.register_autograd(_OP.full_name, _backward, setup_context=_setup_context)
# For the compile back end, which cannot move two layers' weights side by side.
GATED = Op(
    "matmul", "Tensor a, Tensor gate, Tensor partner, str epilogue", _gated_outputs, _arrange_gated, None, "gated_"
)
GATED.refuse_gradient()
