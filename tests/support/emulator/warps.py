"""Emulates Hopper for a kernel that is written for one thread, in inline PTX.

Each warp is a role of its own, and a value is an array of its 32 lanes. A branch on which they differ is a fault.
Shared memory is reached by its addresses.
"""

import re
import threading
from collections import defaultdict
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
from support.emulator.ptx import listed, parsed
from support.emulator.sm import Emulator, Role, wait_for_phase
from support.emulator.swizzled import START, Atoms
from support.emulator.values import Memory, Pointer, nothing

_LANE = np.arange(32, dtype=np.int32)
_WGMMA = re.compile(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(\w+)\.\2")
_ELEMENTS = {"bf16": torch.bfloat16, "f16": torch.float16}


class Lanes(np.ndarray):
    """Triton's values never change, and its integers divide as C's do."""

    __iadd__, __isub__, __iand__ = np.ndarray.__add__, np.ndarray.__sub__, np.ndarray.__and__

    def __floordiv__(self, other):
        return np.ndarray.__floordiv__(self - self % other, other)

    def __mod__(self, other):
        return np.fmod(self, other)

    def __int__(self):
        values = self.tolist()
        assert values.count(values[0]) == len(values), "the lanes of a warp differ"
        return int(values[0])

    def __bool__(self):
        return bool(int(self))

    __index__ = __int__

    def to(self, dtype, bitcast=False):
        return self.view(dtype) if bitcast else self.astype(dtype)


def lanes(data, dtype=None):
    if isinstance(data, Lanes):
        return data if dtype is None else data.astype(dtype)
    return np.full(32, data, dtype or {float: np.float32, int: np.int32}.get(type(data))).view(Lanes)


def _elementwise(function):
    return lambda *operands: function(*map(lanes, operands)).view(Lanes)


class Global:
    """An address for each lane, in elements of a tensor."""

    def __init__(self, data, offset=0):
        self.data, self.offset = data, lanes(offset, np.int64)

    def __add__(self, offset):
        return Global(self.data, self.offset + offset)

    def places(self, chosen, count=1):
        offsets = np.asarray(self.offset)[chosen]
        assert ((offsets >= 0) & (offsets + count <= len(self.data))).all(), "an access outside its tensor"
        assert (offsets % count == 0).all()
        return torch.from_numpy(offsets[:, None] + np.arange(count))

    def load(self):
        return lanes(self.data[self.places(_LANE)].numpy()[:, 0])


class Pending:
    """A register under a group of `wgmma`s. It is no value until a wait has covered that group."""

    def __init__(self, group, result):
        self.group, self.result = group, result


class Group:
    """Its operands must last until it is waited for."""

    def __init__(self, atoms):
        self.atoms, self.read, self.done = atoms, [], False

    def operand(self, descriptor, rows, transposed, dtype):
        places, matrix = self.atoms.operand(descriptor, rows, transposed, dtype)
        self.read.append((places, self.atoms.units[places]))
        return matrix.numpy()

    def finish(self):
        for places, before in self.read:
            assert torch.equal(self.atoms.units[places], before), "an operand changed under its product"
        self.done = True


def _as_matrix(registers):
    """Of each 8 columns of its 16 rows a lane holds two pairs, 8 rows apart."""
    return np.asarray(registers).reshape(-1, 2, 2, 8, 4).transpose(1, 3, 0, 4, 2).reshape(16, -1)


def _as_registers(matrix):
    return matrix.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, 32).view(Lanes)


def _rounded(dtype, high, low):
    return torch.from_numpy(np.stack([low, high], 1)).to(dtype).view(torch.int32).numpy()[:, 0]


_ARITHMETIC = {
    "mov.u32": lambda a: a,
    "mov.b32": lambda a: a,
    "add.u32": lambda a, b: a + b,
    "selp.b32": lambda a, b, chosen: np.where(chosen, a, b),
    "setp.eq.s32": np.equal,
    "setp.eq.u32": np.equal,
    "setp.ne.u32": np.not_equal,
    "setp.lt.s32": np.less,
    "setp.gt.s32": np.greater,
    "vote.sync.any.pred": lambda a, members: np.asarray(a).any(),
    "redux.sync.max.u32": lambda a, members: np.asarray(a).max(),
    "shfl.sync.idx.b32": lambda a, lane, last, members: a[lane],
    "shfl.sync.bfly.b32": lambda a, bits, last, members: a[_LANE ^ bits],
    "shl.b32": lambda a, b: (a << b).astype(np.int32),
    "and.b32": lambda a, b: (a & b).astype(np.int32),
    "cvt.f32.f16": lambda a: a.astype(np.float32),
    "tanh.approx.f32": np.tanh,
    "max.u16x2": lambda a, b: np.maximum(*(np.asarray(each).view(np.uint16) for each in (a, b))).view(np.int32),
    "rcp.approx.ftz.f32": lambda a: 1 / a,
    "cvt.rn.bf16x2.f32": lambda high, low: _rounded(torch.bfloat16, high, low),
    "cvt.rn.f16x2.f32": lambda high, low: _rounded(torch.float16, high, low),
}
_WITHOUT_EFFECT = (
    ".reg",
    "cvta.param.u64",
    "prefetch.tensormap",
    "fence.mbarrier_init.release.cluster",
    "fence.proxy.async.shared::cta",
)


@cache
def _constant(text):
    return lanes(float(text) if "." in text else int(text), None if "." in text else np.int64)


class Statement:
    """One piece of inline PTX, run by one warp."""

    def __init__(self, machine, registers):
        self.machine, self.registers, self.role, self.group = machine, registers, threading.current_thread(), None

    def read(self, operand):
        operand = operand.strip("[]")
        if operand in self.registers:
            return self.registers[operand]
        special = {"%laneid": _LANE, "%tid.x": 32 * self.role.number + _LANE, "global_smem": START}.get(operand)
        return _constant(operand) if special is None else lanes(special)

    def run(self, text):
        (statements, labels), place = parsed(text), 0
        while place < len(statements):
            (guard, negated, name, operands), place = statements[place], place + 1
            self.chosen = np.asarray(self.registers[guard]) != negated if guard else _LANE >= 0
            if name in _WITHOUT_EFFECT or not self.chosen.any():
                continue
            if name in ("bra", "bra.uni"):
                assert self.chosen.all()
                assert labels[operands[0]] >= place, "the loop would never end"
                place = labels[operands[0]]
            elif name == "mov.b32" and operands[0].startswith("{"):
                halves = np.asarray(self.read(operands[1])).view(np.float16).reshape(32, 2).T
                self.registers |= dict(zip(listed(operands[0]), map(lanes, halves), strict=True))
            elif name in _ARITHMETIC:
                self.registers[operands[0]] = lanes(_ARITHMETIC[name](*map(self.read, operands[1:])))
            else:
                getattr(self, "_" + name.split(".")[0])(name, *operands)

    def _elect(self, name, outputs, members):
        self.registers[outputs.split("|")[1]] = lanes(_LANE == 0)

    def _mov(self, name, target, source):
        if source.startswith("{"):
            low, high = (int(self.read(half)) for half in listed(source))
            self.registers[target] = high << 32 | low
        else:
            self.registers[target] = self.machine.parameters[int(source.rpartition("_param_")[2])]

    def _mbarrier(self, name, *operands):
        [place] = [place for place, operand in enumerate(operands) if operand.startswith("[")]
        address, *numbers = (int(self.read(each)) for each in operands[place:])
        barrier = self.machine.atoms.barrier(address)
        assert (barrier.count is None) == (".init" in name), "a barrier is initialised once, and first"
        if ".try_wait" in name:
            wait_for_phase(barrier, *numbers)
            self.registers[operands[0]] = lanes(True)
        elif ".init" in name:
            barrier.init(*numbers)
        else:
            barrier.arrive(int(self.chosen.sum()), *numbers)
            self.role.pause()

    def _bar(self, name, number, threads):
        barrier = self.machine.named[int(self.read(number))]
        assert self.role not in barrier.arrived, "a warp arrived twice"
        barrier.arrived.add(self.role)
        phase = barrier.phase
        if 32 * len(barrier.arrived) == int(threads):
            barrier.arrived, barrier.phase = set(), phase + 1
        self.role.pause(lambda: name == "bar.arrive" or barrier.phase > phase)

    def _atom(self, name, target, address, last):
        [[place]], counters = self.read(address).places(self.chosen), self.read(address).data
        self.registers[target] = lanes(ticket := int(counters[place]))
        counters[place] = 0 if ticket >= int(self.read(last)) else ticket + 1

    def _words(self, address):
        offsets = np.asarray(self.read(address)) - START
        assert (offsets % 16 == 0).all()
        return self.machine.atoms.units.view(torch.int32).numpy(), offsets // 16

    def _ld(self, name, targets, address):
        words, units = self._words(address)
        self.registers |= dict(zip(listed(targets), map(lanes, words[units].T), strict=True))

    def _ldmatrix(self, name, targets, address):
        words, units = self._words(address)
        self.registers |= dict(zip(listed(targets), map(lanes, words[units].reshape(4, 32)), strict=True))

    def _st(self, name, address, sources):
        values = np.stack([self.read(each) for each in (listed(sources) if ".v" in name else [sources])], 1)
        if ".shared" in name:
            words, units = self._words(address)
            words[units] = values
        else:
            target = self.read(address)
            values = torch.from_numpy(np.asarray(values)).view(target.data.dtype)
            target.data[target.places(self.chosen, values.shape[1])] = values[torch.from_numpy(self.chosen)]

    def _cp(self, name, address, tensor, barrier):
        assert self.chosen.sum() == 1
        source, corner = tensor.strip("[]").split(",", 1)
        source, corner = self.read(source), [int(self.read(each)) for each in listed(corner.strip())]
        assert f".{len(corner)}d." in name
        box = Memory(torch.zeros(source.block_shape, dtype=source.dtype))
        inside, held = source.overlap(corner[::-1], box)
        held.copy_(inside)
        atoms, barrier = self.machine.atoms, self.machine.atoms.barrier(int(self.read(barrier)))
        places = atoms.box(int(self.read(address)), box.data.nbytes, 2 * source.block_shape[-1])
        atoms.units[places] = 255

        def land():
            atoms.units[places] = box.data.view(torch.uint8).view(len(places), -1)
            barrier.arrive(0, -box.data.nbytes)

        self.machine.copies.append(land)

    def _wgmma(self, name, *operands):
        if ".fence" in name:
            self.group = Group(self.machine.atoms)
        elif ".commit_group" in name:
            self.role.products.append(self.group)
        elif ".wait_group" in name:
            self.role.pause()
            while len(self.role.products) > int(operands[0]):
                self.role.products.popleft().finish()
            self.registers |= {key: held.result for key, held in self.registers.items() if _is_done(held)}
        else:
            self._multiply(*_WGMMA.fullmatch(name).groups(), *operands)

    def _multiply(self, columns, element, held, a, b, adds, *flags):
        held, dtype, top = listed(held), _ELEMENTS[element], 16 * (self.role.number % 4)
        assert (len(held), flags[:-1]) == (int(columns) // 2, ("1", "1") if a.startswith("{") else ("1", "1", "0"))
        if a.startswith("{"):
            words = np.stack([self.read(each) for each in listed(a)]).astype(np.int32)
            halves = torch.from_numpy(np.asarray(words)).view(dtype).float().numpy()
            left = _as_matrix(halves.reshape(4, 32, 2).transpose(0, 2, 1))
        else:
            left = self.group.operand(self.read(a), 64, False, dtype)[top : top + 16]
        result = left @ self.group.operand(self.read(b), int(columns), flags[-1] == "1", dtype).T
        if self.read(adds):
            result += _as_matrix([getattr(self.registers[each], "result", self.registers[each]) for each in held])
        self.registers |= {
            each: Pending(self.group, row) for each, row in zip(held, _as_registers(result), strict=True)
        }


def _is_done(register):
    return isinstance(register, Pending) and register.group.done


class WarpHopper(Emulator):
    """For a kernel made by `jit_with_boxes`. A priority names a warpgroup, and the first is the producer's."""

    def builtins(self):
        language = SimpleNamespace(
            float32=np.float32, int32=np.int32, int64=np.int64, constexpr=None, static_range=range, cast=lanes,
            where=_elementwise(np.where), maximum=_elementwise(np.fmax), minimum=_elementwise(np.fmin),
            abs=np.abs, exp2=np.exp2, log2=np.log2, load=Global.load, cdiv=lambda a, b: (a + b - 1) // b,
            fma=_elementwise(lambda a, b, c: (a.astype(np.float64) * b + c).astype(np.float32)),
            program_id=lambda axis: lanes(self._started), num_programs=lambda axis: lanes(self._programs),
            allocate_shared_memory=self._allocate, warp_specialize=self._specialise,
            inline_asm_elementwise=self._assembly,
        )  # fmt: skip
        mbarrier = SimpleNamespace(MBarrierLayout=nothing, init=nothing, invalidate=nothing)
        return super().builtins() | {"gl": language, "tl": language, "mbarrier": mbarrier, "range": range}

    def _argument(self, given):
        return Global(Pointer.to(given).data) if isinstance(given, torch.Tensor) else super()._argument(given)

    def run_program(self, *arguments):
        *passed, plan, boxes = arguments
        self.named = defaultdict(lambda: SimpleNamespace(arrived=set(), phase=0))
        self.parameters, self.copies = [], self._engines["copies"]
        for descriptor, box in zip(passed, boxes, strict=False):
            assert max(box) <= 256
            descriptor.block_shape = [*box, descriptor.block_shape[-1]]
            self.parameters += [descriptor, *[None] * 2 * (len(box) + 1)]  # its shape and its strides
        passed = [lanes(each) if isinstance(each, int | float) else each for each in passed]
        self.roles = [self._warp(0, self._kernel, (*passed, plan, boxes))]
        while not all(role.done for role in self.roles):
            actors = [(role.number // 4, role) for role in self.roles] + [("copies", self.copies)]
            ready = [(self._priorities.index(name), place) for place, (name, each) in enumerate(actors) if each.ready()]
            assert ready, "deadlock"
            actors[min(ready)[1]][1].step()
        assert not self.copies, "the program ended under its copies"

    def _warp(self, number, function, arguments):
        role = Role(np.errstate(all="ignore")(function), arguments, 1, self._started)
        role.number = number
        return role

    def _allocate(self, dtype, shape, layout):
        self.atoms = Atoms(shape[0] * 8 // 1024, 128)
        return SimpleNamespace(index=nothing)

    def _specialise(self, partitions, warps, registers):
        """The first warp has run the kernel so far, and goes on as the default partition's first."""
        assert threading.current_thread().has_waited_for_earlier
        work = [each for each, count in zip(partitions, (4, *warps), strict=True) for _ in range(count)]
        self.roles += [self._warp(number, *each) for number, each in enumerate(work) if number]
        work[0][0](*work[0][1])

    def _assembly(self, code, constraints, operands, dtype, is_pure, pack):
        dtypes = dtype if isinstance(dtype, tuple) else (dtype,)
        kinds = [kind for kind in constraints.split(",") if not kind.startswith("~")]
        assert (pack, [kind.startswith("=") for kind in kinds]) == (1, [True] * len(dtypes) + [False] * len(operands))
        undefined = lanes(np.nan)
        registers = {f"${place}": undefined for place in range(len(dtypes))}
        for place, operand in enumerate(operands, len(dtypes)):
            registers[f"${kinds[place] if kinds[place].isdigit() else place}"] = (
                lanes(operand) if isinstance(operand, int) else operand
            )
        Statement(self, registers).run(code)
        results = [registers[f"${place}"] for place in range(len(dtypes))]
        results = tuple(
            each if isinstance(each, Pending) else each.view(kind) if each.itemsize == 4 else each.astype(kind)
            for each, kind in zip(results, dtypes, strict=True)
        )
        return results if isinstance(dtype, tuple) else results[0]
