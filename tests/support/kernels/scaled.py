"""What the scaled matmul tests load into a worker: both kernels, on inputs that a problem cannot ask for."""

from itertools import accumulate
from typing import Literal

import torch

from warptune.kernels.scaled import kernel as built_in
from warptune.kernels.scaled.formats.elements import E8M0, bits_of
from warptune.kernels.scaled.inputs import random_inputs
from warptune.kernels.scaled.problem import GroupedProblem, ScaledProblem
from warptune.kernels.scaled.tensors import Tensors

# The output starts with the first. The second stands for NaN, which no reference may hold.
UNTOUCHED, NAN = 64.0, -64.0


def with_bytes_0_and_255(problem, tensors):
    """In the first block along k the tiny scale is A's and in the second B's. The other's grows to make up for it."""
    if tensors.a.is_meta:
        return tensors
    operands, offsets = (problem.activations, problem.weights), tensors.offsets
    a, b = (
        operand.to_plain(bits_of(scales), offsets).clone()
        for operand, scales in zip(operands, tensors[3:5], strict=True)
    )
    for block, (tiny, huge) in enumerate([(a, b), (b, a)]):
        if problem.weights.scale is E8M0:
            huge[..., block] += tiny[..., block].median()
        tiny[..., block] = 0
    a[1, 2] = b[..., 3, -1] = 255
    return tensors._replace(scale_a=operands[0].from_plain(a, offsets), scale_b=operands[1].from_plain(b))


def with_nan_around_scales(problem, tensors):
    """In the padding of tiled scales, and between the others. A worker always puts NaN before and after a tensor."""

    def surrounded(operand, scales):
        if operand.tiled and scales.is_meta:
            return scales
        if operand.tiled:
            used = torch.full(operand.plain_shape, 255, dtype=torch.uint8, device=scales.device)
            return (bits_of(scales) | ~bits_of(operand.from_plain(used, tensors.offsets))).view(scales.dtype)
        roomy = torch.empty([size + 1 for size in scales.shape] + [3], dtype=scales.dtype, device=scales.device)
        roomy.view(torch.uint8).fill_(255)
        spaced = roomy[*map(slice, scales.shape), 1]
        bits_of(spaced).copy_(bits_of(scales))
        return spaced

    return tensors._replace(
        scale_a=surrounded(problem.activations, tensors.scale_a), scale_b=surrounded(problem.weights, tensors.scale_b)
    )


def with_a_tensor_scale_for_each_expert(problem, tensors):
    return tensors._replace(tensor_scale_a=tensors.tensor_scale_b)


TWISTS = {
    twist.__name__: twist
    for twist in (with_bytes_0_and_255, with_nan_around_scales, with_a_tensor_scale_for_each_expert)
}


def routed_inputs(problem, rows, device):
    """So many rows for each expert. All bits are set in what no expert uses, which is NaN where a type has it."""
    offsets = torch.tensor(list(accumulate(rows)), dtype=torch.int32, device=device)
    tensors = Tensors(None, *random_inputs(problem, offsets, device))
    if not offsets.is_meta:
        weights = tensors.scale_b if problem.is_weight_only else tensors.b.mT if problem.b_transposed else tensors.b
        weights.view(torch.uint8)[[expert for expert, count in enumerate(rows) if count == 0]] = 255
        tensors.a.view(torch.uint8)[sum(rows) :] = 255
    return tensors


class Twisted:
    def inputs(self, problem, torch_device):
        if problem.grouped and problem.rows:
            tensors = routed_inputs(problem, [int(count) for count in problem.rows.split()], torch_device)
        else:
            tensors = Tensors(None, *super().inputs(problem, torch_device))
        if problem.twist:
            tensors = TWISTS[problem.twist](problem, tensors)
        return tensors[1:]

    def initial(self, problem, a, *_):
        return self.output(problem, a.device).fill_(UNTOUCHED)

    def reference(self, problem, *inputs):
        expected = super().reference(problem, *inputs)
        if problem.twist == "with_bytes_0_and_255":
            assert int(expected.isnan().sum()) == problem.m + problem.n - 1  # one row and one column
            expected.nan_to_num_(NAN)
        if problem.grouped:
            expected[int(Tensors(None, *inputs).offsets[-1]) :] = UNTOUCHED
        return expected

    def launch(self, problem, config, out, *inputs):
        super().launch(problem, config, out, *inputs)
        if not out.is_meta:
            out.nan_to_num_(NAN)


class TwistedScaled(Twisted, built_in.ScaledMatmul):
    name = "twisted_scaled"

    class Problem(ScaledProblem, frozen=True):
        twist: Literal["", *TWISTS] = ""


class TwistedGrouped(Twisted, built_in.GroupedMatmul):
    name = "twisted_grouped"

    class Problem(GroupedProblem, frozen=True):
        twist: Literal["", *TWISTS] = ""
        rows: str = ""
