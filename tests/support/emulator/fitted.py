"""Emulates Hopper for the kernels with fitted tiles, whose `wgmma`s and barriers are inline PTX."""

import re
import threading
from functools import partial

import torch
from support.emulator.hopper import Hopper, wait_for_products
from support.emulator.ptx import Warp, listed
from support.emulator.sm import allocate, wait_for_phase
from support.emulator.swizzled import START, Atom, Atoms, Swizzle
from support.emulator.values import Descriptor, Memory, Value, integer, value

from warptune.kernels.common.constants import plain
from warptune.kernels.scaled.formats.elements import bits_of

_WGMMA = re.compile(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k(\d+)\.f32\.(\w+)\.\3")
_RANK_BIT = 24  # of an address in a cluster's shared memory
_OFFSET = (1 << _RANK_BIT) - 1
_ELEMENTS = {"bf16": torch.bfloat16, "f16": torch.float16, "e4m3": torch.float8_e4m3fn}


def _in_registers(matrix):
    """As [register, thread]. Of each 64 rows and 8 columns a thread holds two pairs, 8 rows apart."""
    rows, columns = matrix.shape
    return matrix.reshape(rows // 64, 4, 2, 8, columns // 8, 4, 2).permute(0, 4, 2, 6, 1, 3, 5).reshape(-1, 128)


def _from_registers(registers, shape):
    rows, columns = shape
    return registers.reshape(rows // 64, columns // 8, 2, 2, 4, 8, 4).permute(0, 4, 2, 5, 1, 6, 3).reshape(shape)


class Accumulator:
    """Under a group of `wgmma`s. It is no value until a wait has covered that group."""

    type = Value.type

    def __init__(self, group, result):
        self.group, self.result, self.shape = group, result, result.shape


def _current(acc):
    return acc.result if isinstance(acc, Accumulator) else acc


class Group:
    """The `wgmma`s of one piece of PTX. Their operands must last until they are waited for."""

    def __init__(self, atoms, accs):
        self._atoms, self._read, self._fenced, self.committed, self.done = atoms, [], False, False, False
        self.registers = torch.cat([_in_registers(_current(acc).as_subclass(torch.Tensor)) for acc in accs])

    def execute(self, warp, name, operands):
        assert not self.committed
        if name == "wgmma.fence.sync.aligned":
            self._fenced = True
        elif name == "wgmma.commit_group.sync.aligned":
            self.committed = True
            threading.current_thread().products.append(self)
        else:
            self._multiply(warp, *_WGMMA.fullmatch(name).groups(), operands)

    def _multiply(self, warp, columns, depth, element, operands):
        held = [int(name.removeprefix("$")) for name in listed(operands[0])]
        a, b, adds, sign_a, sign_b, *transposed = map(warp.read, operands[1:])
        columns, dtype = int(columns), _ELEMENTS[element]
        assert self._fenced
        assert (len(held), int(depth) * dtype.itemsize, sign_a, sign_b) == (columns // 2, 32, 1, 1)
        assert len(transposed) == (2 if dtype.itemsize == 2 else 0)
        (of_a, left), (of_b, right) = (
            self._atoms.operand(descriptor, rows, flipped, dtype)
            for descriptor, rows, flipped in zip((a, b), (64, columns), transposed or (0, 0), strict=True)
        )
        self._read += [(places, self._atoms.units[places]) for places in (of_a, of_b)]
        self.registers[held] = _in_registers(left @ right.T) + (self.registers[held] if adds else 0)

    def finish(self):
        for places, before in self._read:
            assert torch.equal(self._atoms.units[places], before), "an operand changed under its product"
        self.done = True


class FittedHopper(Hopper):
    """For a kernel whose last arguments are `PLAN` and `BOXES`."""

    def __init__(self, kernel, priorities):
        super().__init__(kernel, priorities)
        self._memories, self._descriptors, self._joined = {}, [], set()

    @property
    def _rank(self):
        return self._program % self._cluster_size

    @property
    def _atoms(self):
        return self._memories[self._rank]

    def cluster_size(self, arguments):
        return 1 if plain(plain(arguments[-2].tiling).multicast) == "none" else 2

    def builtins(self):
        common = super().builtins()
        others = common["gl"].inline_asm_elementwise
        vars(common["gl"]).update(
            allocate_shared_memory=self._allocate, inline_asm_elementwise=partial(self._assembly, others)
        )
        return common

    def run_program(self, *arguments):
        descriptors, boxes = [each for each in arguments if isinstance(each, Descriptor)], arguments[-1]
        for descriptor, rows in zip(descriptors[: len(boxes)], boxes, strict=True):
            built_rows, columns = descriptor.block_shape
            assert built_rows == 8
            assert 0 < rows <= 256
            descriptor.block_shape, descriptor.layout = [rows, columns], Swizzle(columns * descriptor.dtype.itemsize)
        self._descriptors = descriptors
        super().run_program(*arguments)

    def _allocate(self, dtype, shape, layout):
        if not isinstance(layout, Swizzle):
            return allocate(dtype, shape, layout)
        self._memories[self._rank] = Atoms(shape[0], layout.bytes)
        return self._atoms

    def _load(self, source, corner, barrier, atom):
        assert threading.current_thread().has_waited_for_earlier
        box, units = Memory(torch.empty(source.block_shape, dtype=source.dtype)), atom.memory.units
        inside, held = source.overlap(corner, box)
        places = atom.memory.box(atom.address, box.data.nbytes, source.layout.bytes)

        def land():
            bits_of(box.data).zero_()
            held.copy_(inside)
            units[places] = box.data.view(torch.uint8).view(len(places), -1)
            barrier.arrive(0, -box.data.nbytes)

        units[places] = 255
        self._engines["copies"].append(land)

    def _assembly(self, others, code, constraints, operands, dtype, is_pure, pack):
        if not code:
            return others(code, constraints, operands, dtype, is_pure, pack)
        kinds = [kind for kind in constraints.split(",") if kind != "~{memory}"]
        outputs = len(dtype) if isinstance(dtype, tuple) else 1
        assert len(kinds) == (outputs + len(operands)) * pack
        if "prefetch.tensormap" in code:  # only a hint; the build checks that it names descriptors
            return None
        if "cp.async.bulk" in code:
            return self._multicast(code, *map(int, operands))
        if "barrier.cluster" in code:
            return self._join()
        if "wgmma" not in code:
            return self._on_each_warp(code, operands)
        accs, count = operands[:outputs], outputs * pack
        assert kinds[: 2 * count] == ["=f"] * count + list(map(str, range(count)))
        if waited := re.fullmatch(r"wgmma\.wait_group\.sync\.aligned (\d+);", code):
            wait_for_products(int(waited[1]))
            return tuple(acc.result if isinstance(acc, Accumulator) and acc.group.done else acc for acc in accs)
        scalars = {f"${2 * count + place * pack}": int(spread[0, 0]) for place, spread in enumerate(operands[outputs:])}
        group = Group(self._atoms, accs)
        assert len(group.registers) == count
        Warp(scalars, group.execute).run(code)
        assert group.committed
        results = (_from_registers(each, accs[0].shape) for each in group.registers.split(pack))
        return tuple(Accumulator(group, value(result)) for result in results)

    def _multicast(self, code, row, column, address, barrier):
        source = self._descriptors[int(re.search(r"_param_(\d+);", code)[1]) // 5]
        assert "multicast::cluster [$3], [at, {$2, $1}], [$4], 3;" in code
        assert address >> _RANK_BIT == barrier >> _RANK_BIT == self._rank
        for memory in self._memories.values():
            self._load(source, (row, column), memory.barrier(barrier & _OFFSET), Atom(memory, address & _OFFSET))

    def _join(self):
        role, roles = threading.current_thread(), [role for own in self._cluster for role in own]
        assert sum(role.warps for role in self._cluster[0]) % 4 == 0, "a warp with no role would never arrive"
        self._joined.add(role)
        role.pause(lambda: self._joined.issuperset(roles))

    def _on_each_warp(self, code, operands):
        """An operand or the result is one number, or one for each warp."""
        warps, results = getattr(threading.current_thread(), "warps", self._warps), []
        operands = [torch.as_tensor(operand).expand(warps).tolist() for operand in operands]
        for warp in range(warps):
            registers = {f"${1 + place}": each[warp] for place, each in enumerate(operands)}
            registers |= {"global_smem": START | self._rank << _RANK_BIT, "%tid.x": 32 * warp}
            results.append(Warp(registers, self._on_barrier).run(code).get("$0", 0))
        if "mbarrier.arrive.shared" in code:
            threading.current_thread().pause()
        return value(results) if len(set(results)) > 1 else integer(results[0])

    def _on_barrier(self, warp, name, operands):
        [place] = [place for place, operand in enumerate(operands) if operand.startswith("[")]
        address, *numbers = map(warp.read, operands[place:])
        rank, name = address >> _RANK_BIT, name.removesuffix(".b64")
        if name.endswith("cluster"):
            assert not all(role.done for role in self._cluster[rank]), "an arrival in a program that has ended"
        else:
            assert rank == self._rank
        barrier = self._memories[rank].barrier(address & _OFFSET)
        assert (barrier.count is None) == name.startswith("mbarrier.init"), "a barrier is initialised once, and first"
        match name.partition(".shared::")[0]:
            case "mbarrier.init":
                barrier.init(*numbers)
            case "mbarrier.arrive" | "mbarrier.arrive.expect_tx":
                assert len(numbers) == ("expect_tx" in name)
                barrier.arrive(1, *numbers)
            case "mbarrier.try_wait.parity":
                wait_for_phase(barrier, *numbers)
                warp.registers[operands[0]] = 1
            case _:
                raise AssertionError(f"the emulator does not know {name}")
