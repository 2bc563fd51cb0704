"""Emulates a CDNA compute unit: LDS, buffer loads and MFMA.

A workgroup has no roles. Its waves may drift apart between barriers, and a direct load lands only when waited for.
"""

from collections import deque
from types import SimpleNamespace

import torch
from support.emulator.sm import Emulator
from support.emulator.values import Memory, integer, poison

_BUFFER_BYTES = 2**31 - 2


class Stage(Memory):
    """An allocation in LDS, which knows what the other waves may still be doing to it."""

    filled, landed, visible, being_read, unread = False, True, False, False, False

    def store(self, values):
        assert not self.being_read, "a stage is filled while other waves may be reading it"
        assert not self.unread, "a stage is filled again before it was read"
        super().store(values)
        self.filled, self.visible, self.unread = True, False, True

    def load(self, layout):
        assert self.visible, "a stage is read before every wave's share has landed"
        self.being_read, self.unread = True, False
        return super().load(layout)

    def permute(self, order):
        return SimpleNamespace(load=lambda layout: self.load(layout).permute(order))


class Cdna(Emulator):
    def builtins(self):
        common = super().builtins()
        common["gl"].allocate_shared_memory = self._allocate
        cdna3 = SimpleNamespace(buffer_load=_buffer_load, mfma=lambda a, b, total: total + a.float() @ b.float())
        async_copy = SimpleNamespace(
            buffer_load_to_shared=self._load_to_shared, commit_group=self._commit_group, wait_group=self._wait_group,
            load_shared_relaxed=lambda stage, layout: stage.load(layout),
        )  # fmt: skip
        return common | {"cdna3": cdna3, "async_copy": async_copy, "barrier": self._barrier}

    def run_program(self, *arguments):
        self._stages, self._open_group, self._groups = [], [], deque()
        super().run_program(*(integer(each) if isinstance(each, int) else each for each in arguments))
        self._free_stages()

    def _allocate(self, dtype, shape, layout):
        if any(stage.filled for stage in self._stages):  # the next tile's ring takes the same memory
            assert not any(stage.being_read for stage in self._stages), "the ring is reused while read"
            self._free_stages()
        self._stages.append(Stage(poison(torch.empty(shape, dtype=dtype))))
        return self._stages[-1]

    def _free_stages(self):
        assert all(stage.landed for stage in self._stages), "a fill outlives the ring"
        self._stages = []

    def _barrier(self):
        for stage in self._stages:
            stage.being_read, stage.visible = False, stage.landed

    def _load_to_shared(self, stage, base, offsets, inside):
        stage.store(_buffer_load(base, offsets, inside))
        stage.landed = False
        self._open_group.append(stage)

    def _commit_group(self):
        self._groups.append(self._open_group)
        self._open_group = []

    def _wait_group(self, pending):
        assert pending >= 0
        while len(self._groups) > pending:
            for stage in self._groups.popleft():
                stage.landed = True
        self._barrier()  # the compiler's, which the tests of the generated code look for


def _buffer_load(base, offsets, inside):
    assert offsets.dtype == torch.int32
    used, matrix = offsets[inside].long(), base.tensor
    assert ((used >= 0) & (used * matrix.itemsize < _BUFFER_BYTES)).all(), "an offset is out of a buffer's reach"
    rows, columns = (torch.arange(size) * stride for size, stride in zip(matrix.shape, matrix.stride(), strict=True))
    assert torch.isin(base.offset + used, rows[:, None] + columns).all(), "a load strays from its operand"
    return (base + offsets).load(inside, 0)
