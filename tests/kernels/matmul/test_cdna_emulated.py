"""The CDNA matmul's own launcher and device functions, run on the CPU.

Triton's interpreter does not run Gluon. So a child process (this file as a script) runs the functions as plain Triton,
with a strict model of the few operations that only Gluon has. Layouts are left to the tests that compile.
"""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.compiles

SMALL = {"block_m": 32, "block_n": 32, "block_k": 32, "warp_m": 32, "warp_n": 32, "split_k": 1, "group_m": 1}
RAGGED = {"m": 40, "n": 48, "k": 72}
RINGS = [("registers", 1), ("registers", 2), ("registers", 3), ("direct", 2), ("direct", 3), ("direct", 4)]


def _case(fields, loads="registers", stages=2, **config):
    return fields, SMALL | {"loads": loads, "num_stages": stages} | config


CASES = {
    # Fewer steps than stages, whole laps, and the longest rest of a lap.
    **{
        f"{loads}-{stages}-stages-{steps}-steps": _case({"m": 8, "n": 8, "k": 32 * steps - 8}, loads, stages)
        for loads, stages in RINGS
        for steps in (1, 2 * stages - 1, 2 * stages)
    },
    **{
        f"{loads}-{layout}": _case(RAGGED | {"layout": layout, "dtype": "float16"}, loads, persistent=True, group_m=4)
        for loads, layout in (("registers", "nt"), ("direct", "nn"), ("registers", "tn"), ("direct", "tt"))
    },
    **{
        f"unaligned-{layout}": _case({"m": 33, "n": 35, "k": 67, "layout": layout, "aligned": False})
        for layout in ("nt", "tn")
    },
    "short-vectors": _case({"m": 34, "n": 36, "k": 70, "layout": "nn"}),
    "one-element": _case({"m": 1, "n": 1, "k": 1}),
    "split": _case(RAGGED, "direct", 3, split_k=2, persistent=True),
    "empty-splits": _case({"m": 8, "n": 8, "k": 136}, split_k=4),
    "gated": _case(RAGGED | {"n": 80, "epilogue": "swiglu", "bias": True}, "direct", split_k=2, store_chunks=2),
    "gated-nn": _case(RAGGED | {"n": 74, "epilogue": "swiglu", "layout": "nn"}, stages=1),
    "fused": _case(RAGGED | {"epilogue": "gelu", "scale": True, "residual": True, "out_dtype": "float32"}),
    "past-32-bits": _case({"m": 40, "n": 8, "k": 40, "row_stride": 2**26}, block_m=16, warp_m=16),
}


@pytest.fixture(scope="module")
def faults():
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    child = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)


@pytest.mark.parametrize("case", CASES)
def test_the_product_is_right_and_no_access_races_or_strays(faults, case):
    assert faults[case] is None


class Machine:
    """One workgroup's LDS. Waves may drift apart between barriers, and a direct load lands only when waited for."""

    def __init__(self, tl, operands):
        self.tl, self.operands = tl, operands
        self.buffers, self.open_group, self.groups = [], [], []

    def barrier(self):
        for buffer in self.buffers:
            buffer.being_read = False
            buffer.visible = buffer.landed

    def commit_group(self):
        self.groups.append(self.open_group)
        self.open_group = []

    def wait_group(self, pending):
        assert pending >= 0
        while len(self.groups) > pending:
            for buffer in self.groups.pop(0):
                buffer.landed = True
        self.barrier()  # the compiler's, which the tests of the generated code look for

    def allocate(self, dtype, shape, layout):
        if any(buffer.tile is not None for buffer in self.buffers):  # the next tile's ring takes the same memory
            self.finish()
        self.buffers.append(Buffer())
        return self.buffers[-1]

    def finish(self, next_program=False):
        assert all(buffer.landed for buffer in self.buffers), "a fill outlives the ring"
        assert next_program or not any(buffer.being_read for buffer in self.buffers), "the ring is reused while read"
        self.buffers = []

    def buffer_load(self, base, offsets, inside):
        used = offsets.handle.data[inside.handle.data].astype("int64") * 2
        assert offsets.dtype.is_int32()
        assert ((used >= 0) & (used < 2**31 - 2)).all(), "an offset is out of a buffer's reach"
        assert set((used + base.handle.data.item()).tolist()) <= self.operands, "a load strays from the operands"
        return self.tl.load(base + offsets, inside, 0.0)

    def buffer_load_to_shared(self, buffer, base, offsets, inside):
        buffer.store(self.buffer_load(base, offsets, inside))
        buffer.landed = False
        self.open_group.append(buffer)

    def mfma(self, a, b, total):
        return self.tl.dot(a.to(self.tl.float32), b.to(self.tl.float32), total)


class Buffer:
    tile, landed, visible, being_read, unread = None, True, False, False, False

    def store(self, tile):
        assert not self.being_read, "a stage is filled while other waves may be reading it"
        assert not self.unread, "a stage is filled again before it was read"
        self.tile, self.visible, self.unread = tile, False, True

    def load(self, layout):
        assert self.visible, "a stage is read before every wave's share has landed"
        self.being_read, self.unread = True, False
        return self.tile

    def permute(self, order):
        return SimpleNamespace(load=lambda layout: self.load(layout).permute(order))


def _interpreting_gluon():
    """Returns the machine that the kernel's Gluon operations now run on."""
    import triton
    import triton.language as tl
    from triton.experimental import gluon
    from triton.runtime import interpreter

    gluon.jit, tl.block_type.layout = triton.jit, None
    from warptune.kernels.common import epilogue
    from warptune.kernels.matmul.cdna import device as cdna_jit

    machine = Machine(tl, set())

    class Language(SimpleNamespace):
        def __getattr__(self, name):
            return getattr(tl, name)

    cdna_jit.gl = epilogue.gl = Language(
        arange=lambda start, end, layout: tl.arange(start, end),
        zeros=lambda shape, dtype, layout: tl.full(shape, 0, dtype),
        SliceLayout=lambda axis, parent: None,
        allocate_shared_memory=machine.allocate,
        multiple_of=_checked_multiple,
    )
    cdna_jit.tl = epilogue.tl = tl  # the interpreter looks for it among a function's globals
    # It patches the language again in every call, which takes most of the time. Once, at the launch, is enough.
    cdna_jit.core = tl.core
    interpreter.InterpretedFunction.__call__ = lambda function, *given, **named: function.rewrite()(*given, **named)
    cdna_jit.cdna3 = cdna_jit.async_copy = machine
    cdna_jit.barrier, machine.load_shared_relaxed = machine.barrier, lambda buffer, layout: buffer.load(layout)
    enter = interpreter.interpreter_builder.set_grid_idx
    interpreter.interpreter_builder.set_grid_idx = lambda *index: (machine.finish(next_program=True), enter(*index))
    return machine


def _checked_multiple(pointer, size):
    assert pointer.handle.data.item() % size == 0, "the compiler is promised an alignment that does not hold"
    return pointer


def _addresses(matrix):
    (rows, columns), (down, across) = matrix.shape, matrix.stride()
    return {matrix.data_ptr() + 2 * (row * down + column * across) for row in range(rows) for column in range(columns)}


def _run(machine, fields, changes):
    import mmap

    import torch

    from warptune.kernels.core.launching import standing_in_for
    from warptune.kernels.core.problems import parse_problem
    from warptune.kernels.core.space import Space
    from warptune.kernels.matmul import Matmul
    from warptune.records import Device

    kernel, cpu, fields = Matmul(), torch.device("cpu"), dict(fields)
    row_stride = fields.pop("row_stride", None)
    problem, device = parse_problem(kernel, fields), Device(name="one unit", target="gfx950", sm_count=1)
    config = Space(kernel, problem, device).complete({"implementation": "cdna", "persistent": False} | changes)
    torch.manual_seed(0)
    a, *others = kernel.inputs(problem, cpu)
    if row_stride:  # only the pages that are touched take memory
        memory = torch.frombuffer(mmap.mmap(-1, 2 * row_stride * problem.m), dtype=a.dtype)
        a = memory.as_strided(a.shape, (row_stride, 1)).copy_(a)
    machine.__init__(machine.tl, _addresses(a) | _addresses(others[0]))
    framed = torch.full((problem.m + 64, problem.width + 64), torch.nan, dtype=problem.output_dtype)
    out = framed[32:-32, 32:-32]
    with standing_in_for(device):
        kernel.launch(problem, config, out, a, *others)
    machine.finish(next_program=True)
    expected, allowed = kernel.reference(problem, a, *others), kernel.tolerance(problem)
    torch.testing.assert_close(out.to(expected.dtype), expected, rtol=allowed.relative, atol=allowed.absolute)
    assert (~framed.isnan()).sum() == out.numel(), "a store strays from the output"


def _fault(machine, fields, changes):
    try:
        _run(machine, fields, changes)
    except Exception as error:
        return repr(error)
    return None


if __name__ == "__main__":
    model = _interpreting_gluon()
    from warptune.kernels.matmul.cdna import launch as cdna

    cdna.programs_per_cu = lambda *_: 1  # so that a persistent program has several tiles of a small problem
    print(json.dumps({name: _fault(model, *case) for name, case in CASES.items()}))
