"""Emulates Hopper for 4-bit weights, whose main loop is PTX in which each thread has values of its own."""

import re
import threading

import numpy as np
import torch
from support.emulator.fitted import FittedHopper, _from_registers, _in_registers
from support.emulator.ptx import Warp, listed
from support.emulator.swizzled import START
from support.emulator.values import value

_THREADS, _WARPS = 128, 4
_TYPES = {"bf16": torch.bfloat16, "f16": torch.float16}
_WGMMA = re.compile(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(\w+)\.\2")
_PAIRWISE = {"sub.rn": torch.sub, "mul.rn": torch.mul, "max": torch.fmax, "fma.rn": lambda a, b, c: a * b + c}


def _floats(words, dtype):
    """As [thread, the floats in its word]."""
    held = torch.from_numpy(np.broadcast_to(words, _THREADS).astype(np.uint32))
    return held.view(dtype).view(_THREADS, -1).double()


def _words(floats, dtype):
    return floats.to(dtype).view(torch.uint32).numpy()[:, 0].astype(np.int64)


def _permuted(a, b, selector):
    return sum(((b << 32 | a) >> 8 * (selector >> 4 * byte & 7) & 255) << 8 * byte for byte in range(4))


def _bytes_at(pointer, size):
    """As a bulk copy takes them: in units of 16."""
    first, held = int(pointer.offset) * pointer.data.itemsize, pointer.data.view(torch.uint8)
    assert first % 16 == size % 16 == 0
    assert 0 <= first < first + size <= len(held), "a copy from outside its tensor"
    return held[first : first + size].view(-1, 16)


class Registers(dict):
    """Those that a `wgmma` under way reads may not be written."""

    def __init__(self, given, groups):
        super().__init__(given)
        self._groups = groups

    def __setitem__(self, name, held):
        assert not any(name in group.fragments for group in self._groups), f"{name} changed under its product"
        super().__setitem__(name, held)


class Group:
    def __init__(self):
        self.fragments, self.read = set(), []


class Warpgroup:
    """A register is one number, or an array of one for each thread."""

    def __init__(self, atoms, acc, on_barrier):
        self._atoms, self._on_barrier, self._open, self.groups = atoms, on_barrier, None, []
        self.acc = _in_registers(acc.as_subclass(torch.Tensor)).clone()

    def execute(self, warp, name, operands):
        if name.startswith("mbarrier"):
            for _ in range(_WARPS if "arrive" in name else 1):
                self._on_barrier(warp, name, operands)
            threading.current_thread().pause()
        elif name.startswith("wgmma"):
            self._wgmma(warp, name, operands)
        else:
            targets = listed(operands[0]) if operands[0].startswith("{") else operands[:1]
            sources = [warp.read(each) for operand in operands[1:] for each in self._parts(operand)]
            for target, result in zip(targets, self._results(name, len(targets), *sources), strict=True):
                warp.registers[target] = result

    @staticmethod
    def _parts(operand):
        return listed(operand) if operand.startswith("{") else [operand]

    def _results(self, name, count, a, *others):
        operation, _, kind = name.rpartition(".")
        if name.startswith("ld.shared"):
            size = int(kind[1:]) // 8
            assert not (a % (size * count)).any(), "a misaligned load"
            held = self._atoms.units.numpy().reshape(-1)[a[:, None] - START + np.arange(size * count)]
            return held.view(f"u{size}").astype(np.int64).T
        if name == "mov.b32":
            return [a & 0xFFFF, a >> 16] if count == 2 else [others[0] << 16 | a]
        if name == "lop3.b32":
            assert others[2] == 0xEA
            return [a & others[0] | others[1]]
        if name == "prmt.b32":
            return [_permuted(a, *others)]
        if name == "cvt.f32.f16":
            return [_words(_floats(a, torch.float16)[:, :1], torch.float32)]
        if name.startswith("cvt.rn"):
            pairs = torch.cat([_floats(each, torch.float32) for each in (*others, a)], 1)
            return [_words(pairs, _TYPES[name.split(".")[2].removesuffix("x2")])]
        dtype = _TYPES[kind.removesuffix("x2")]
        return [_words(_PAIRWISE[operation](*(_floats(each, dtype) for each in (a, *others))), dtype)]

    def _wgmma(self, warp, name, operands):
        if name == "wgmma.fence.sync.aligned":
            self._open = Group()
        elif name == "wgmma.commit_group.sync.aligned":
            self.groups.append(self._open)
            self._open = None
        elif name == "wgmma.wait_group.sync.aligned":
            threading.current_thread().pause()
            while len(self.groups) > int(operands[0]):
                for places, before in self.groups.pop(0).read:
                    assert torch.equal(self._atoms.units[places], before), "an operand changed under its product"
        else:
            columns, element = _WGMMA.fullmatch(name).groups()
            held, fragment = [int(each.removeprefix("$")) for each in listed(operands[0])], listed(operands[1])
            assert (len(held), operands[3:]) == (int(columns) // 2, ["1", "1", "1", "0"])
            pairs = [_floats(warp.read(each), _TYPES[element]).T for each in fragment]
            places, right = self._atoms.operand(warp.read(operands[2]), int(columns), False, _TYPES[element])
            self._open.fragments.update(fragment)
            self._open.read.append((places, self._atoms.units[places]))
            self.acc[held] += _in_registers(_from_registers(torch.cat(pairs), (64, 16)).float() @ right.T)


class DecodingHopper(FittedHopper):
    def _assembly(self, others, code, constraints, operands, dtype, is_pure, pack):
        if "cp.async.bulk.prefetch" in code:
            return _bytes_at(*operands)
        if "cp.async.bulk.shared" in code:
            return self._bulk_copy(code, *operands)
        if "wgmma" not in code:
            return super()._assembly(others, code, constraints, operands, dtype, is_pure, pack)
        acc, *scalars = operands
        given = {f"${(2 + place) * pack}": int(spread[0, 0]) for place, spread in enumerate(scalars)}
        warpgroup = Warpgroup(self._atoms, acc, self._on_barrier)
        warp = Warp({}, warpgroup.execute)
        warp.registers = Registers(given | {"%tid.x": np.arange(_THREADS) + _THREADS}, warpgroup.groups)
        warp.run(code)
        assert not warpgroup.groups, "the main loop ended under its products"
        return value(_from_registers(warpgroup.acc, acc.shape))

    def _on_barrier(self, warp, name, operands):
        if name.startswith("mbarrier.expect_tx"):
            self._atoms.barrier(warp.read(operands[0])).arrive(0, warp.read(operands[1]))
        else:
            super()._on_barrier(warp, name, operands)

    def _bulk_copy(self, code, offset, source, size, number):
        def start(warp, name, operands):
            to, _, size, barrier = map(warp.read, operands)
            assert to % 16 == 0
            assert threading.current_thread().has_waited_for_earlier
            held, places = _bytes_at(source, size), self._atoms.unswizzled(to, size)

            def land():
                self._atoms.units[places] = held
                self._atoms.barrier(barrier).arrive(0, -size)

            self._atoms.units[places] = 255
            self._engines["small copies"].append(land)

        Warp({"$1": int(offset), "$2": 0, "$3": int(size), "$4": int(number)}, start).run(code)
