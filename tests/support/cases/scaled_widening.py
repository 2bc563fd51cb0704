"""The `widened` implementation's conversion, for a Python that interprets Triton."""

import torch
from support.emulator.launch import CPU

from warptune.kernels.core.targets import INTERPRETER_DEVICE
from warptune.kernels.scaled.formats.elements import bits_of
from warptune.kernels.scaled.tensors import Tensors
from warptune.kernels.scaled.widened import launch as widened


def _inputs(case):
    space = case.space(INTERPRETER_DEVICE)
    return space.kernel, space.problem, Tensors(None, *space.kernel.inputs(space.problem, CPU))


def converted_and_decoded(case):
    """For each operand, its rows that an expert has: as converted, and as the reference decodes them."""
    _, problem, tensors = _inputs(case)
    wide, used = widened.dequantised(problem, tensors), int(tensors.offsets[-1]) if problem.grouped else problem.m
    a, b = (
        operand.decode(rows, operand.to_plain(bits_of(scales), tensors.offsets))
        for operand, rows, scales in zip(
            (problem.activations, problem.weights),
            (bits_of(tensors.a), bits_of(tensors.b).mT),
            tensors[3:5],
            strict=True,
        )
    )
    return (wide.a[:used], a[:used]), (wide.b.mT, b)


def converted_and_product(case):
    """The tensors, with an output as it is before the launch, and what that must hold afterwards."""
    kernel, problem, tensors = _inputs(case)
    out = kernel.initial(problem, *tensors[1:]) if problem.grouped else kernel.output(problem, CPU).fill_(torch.nan)
    return widened.dequantised(problem, tensors._replace(out=out)), kernel.reference(problem, *tensors[1:])
