"""The built-in epilogues."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch.nn import functional

from warptune.kernels.core.epilogue import Epilogue
from warptune.kernels.core.kernel import Tolerance


@triton.jit
def relu(values, rows, columns, inside, extras):
    return tl.maximum(values, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def gelu(values, rows, columns, inside, extras):
    """x Φ(x) = relu(x) - |x| Φ(-|x|), with log2 Φ(-|x|) as a minimax polynomial.

    The error is under 2e-7, as with `erf`, for a third of the instructions. The matrix units idle while this runs.
    """
    size = tl.minimum(tl.abs(values), 6.0)
    power = size * 2.6601168e-05 - 7.1120251e-04
    power = power * size + 7.8861434e-03
    power = power * size - 5.3105719e-02
    power = power * size - 4.5900160e-01
    power = power * size - 1.1511277
    return relu(values, rows, columns, inside, extras) - size * tl.exp2(power * size - 1.0)


@triton.jit
def _times_sigmoid(values, power):
    """values / (1 + 2^power). Squaring a reciprocal root takes two instructions, where a division takes several."""
    root = tl.rsqrt(1.0 + tl.exp2(power))
    return values * root * root


@triton.jit
def gelu_tanh(values, rows, columns, inside, extras):
    # (1 + tanh(u)) / 2 is sigmoid(2u), for u = √(2/π) (x + 0.044715 x³); the constants include -2 log2(e).
    return _times_sigmoid(values, values * (-2.3022082 - 0.10294324 * values * values))


@triton.jit
def silu(values, rows, columns, inside, extras):
    return _times_sigmoid(values, values * -1.4426950)


class Relu(Epilogue):
    name, function = "relu", relu

    def reference(self, problem: Any, values: torch.Tensor) -> torch.Tensor:
        return functional.relu(values)


class Gelu(Epilogue):
    name, function = "gelu", gelu

    def reference(self, problem: Any, values: torch.Tensor) -> torch.Tensor:
        return functional.gelu(values)


class GeluTanh(Epilogue):
    name, function = "gelu_tanh", gelu_tanh

    def reference(self, problem: Any, values: torch.Tensor) -> torch.Tensor:
        return functional.gelu(values, approximate="tanh")


class Silu(Epilogue):
    name, function = "silu", silu

    def reference(self, problem: Any, values: torch.Tensor) -> torch.Tensor:
        return functional.silu(values)


class SwiGlu(Silu):
    name, gated = "swiglu", True

    def tolerance(self, problem: Any, product: Tolerance) -> Tolerance:
        """Each factor's error is multiplied by the other factor, which stays under 8."""
        return product._replace(relative=2 * product.relative, absolute=8 * product.absolute)


class GeGluTanh(GeluTanh):
    name, gated, tolerance = "geglu_tanh", True, SwiGlu.tolerance


BUILT_IN = frozenset({"none", Relu.name, Gelu.name, GeluTanh.name, Silu.name, SwiGlu.name, GeGluTanh.name})
