"""Hopper's `wgmma` at any width that is a multiple of 8, chosen at run time.

Gluon's tensors are powers of two, and so are its own `wgmma`s. These are inline PTX instead. An accumulator is padded
to a power of two, and its columns from the width on keep what they held. The PTX has a case for each width, so one
build serves them all.

`wgmma` takes 64 rows of its left operand at a time. Operands lie in shared memory in swizzle atoms of 8 rows, and are
named by their offsets in atoms. An operand has two parts under a gated epilogue, each with its own accumulator.
"""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warptune.kernels.common.constants import Constants

PRODUCER_REGISTERS = gl.constexpr(32)
ATOM_ROWS = gl.constexpr(8)
# Where a program's shared memory starts. Asking takes some 50 cycles, and ptxas would ask again for every stage.
SHARED_BASE = gl.constexpr(1024)


@dataclass(frozen=True)
class Mma(Constants):
    """One consumer's `wgmma`s."""

    element: str  # as PTX names it
    swizzle: int  # the bytes of each row of a K tile
    rows: int
    narrowest: int
    widest: int
    left_parts: int
    right_parts: int
    left_transposed: bool
    right_transposed: bool
    left_atoms: int  # of one part of one K tile, with all consumers' rows
    one_width: bool = False  # of all `wgmma`s that write the same registers


@gluon.constexpr_function
def padded(width):
    return max(16, 1 << (width - 1).bit_length())


@gluon.constexpr_function
def _tied(outputs, others):
    return ",".join(["=f"] * outputs + [str(index) for index in range(outputs)] + ["r"] * others + ["~{memory}"])


@gluon.constexpr_function
def _instructions(mma, held_columns, k_tiles, accumulates):
    """Operands: the accumulators, the same as inputs, and a copy for each register of `multiply`'s four scalars."""
    plain = {name: getattr(value, "value", value) for name, value in vars(mma).items()}
    element, swizzle, rows = plain["element"], plain["swizzle"], plain["rows"]
    parts = plain["left_parts"] * plain["right_parts"]
    wide = element in ("bf16", "f16")
    registers = rows * held_columns // 128
    left, right, right_atoms, width = (f"${(2 * parts + index) * registers}" for index in range(4))
    atom = swizzle // 2  # in a descriptor's units of 16 bytes
    base = SHARED_BASE.value // 16
    high = atom | {128: 1, 64: 2, 32: 3}[swizzle] << 30

    widths = range(plain["narrowest"], plain["widest"] + 1, 8)

    def low(transposed: bool, atoms: int, step: int):
        """Transposed, a K tile is a row of square boxes, and a step of K is two atoms down in each."""
        box = swizzle // 16 * atom
        return atoms * atom + (step * 2 * atom + (box << 16) if transposed else step * 2 + (1 << 16))

    def case(columns: int):
        yield "wgmma.fence.sync.aligned;"
        for k_tile in range(k_tiles):
            for step in range(swizzle // 32):
                for part in range(parts):
                    of_left = k_tile * plain["left_parts"] + part % plain["left_parts"]
                    of_right = k_tile * plain["right_parts"] + part % plain["right_parts"]
                    yield f"mad.lo.u32 lo, {right_atoms}, {of_right * atom}, right;"
                    yield f"add.u32 lo, lo, {low(plain['right_transposed'], 0, step)}; mov.b64 b, {{lo, hi}};"
                    for slab in range(rows // 64):
                        offset = low(plain["left_transposed"], of_left * plain["left_atoms"] + 8 * slab, step)
                        first = part * registers + slab * held_columns // 2
                        held = ",".join(f"${first + index}" for index in range(columns // 2))
                        adds = "1" if accumulates or k_tile > 0 or step > 0 else "0" if plain["one_width"] else "never"
                        majors = f", {plain['left_transposed']:d}, {plain['right_transposed']:d}" if wide else ""
                        yield f"add.u32 lo, left, {offset}; mov.b64 a, {{lo, hi}};"
                        yield (
                            f"wgmma.mma_async.sync.aligned.m64n{columns}k{16 if wide else 32}.f32.{element}.{element} "
                            f"{{{held}}}, a, b, {adds}, 1, 1{majors};"
                        )
        yield "wgmma.commit_group.sync.aligned;"

    lines = [
        f"{{ .reg .b32 left, right, lo, hi; .reg .b64 a, b; mov.b32 hi, {high};",
        # With a constant, ptxas would give each width registers of its own, and run every `wgmma` alone.
        f".reg .pred never; setp.eq.s32 never, {right}, 0;",
        f"mad.lo.u32 left, {left}, {atom}, {base}; mad.lo.u32 right, {right}, {atom}, {base};",
    ]
    if len(widths) > 1:
        lines.append(f"max.s32 lo, {width}, {widths[0]}; add.s32 lo, lo, {7 - widths[0]}; shr.u32 lo, lo, 3;")
        lines.append(f"cases: .branchtargets {', '.join(f'n{each}' for each in widths)}; brx.idx.uni lo, cases;")
    for each in widths:
        lines += [f"n{each}:", *case(each), "bra.uni done;"]
    return "\n".join([*lines, "done: }"])


@gluon.constexpr_function
def accumulator_layout(columns):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def zero_accumulator(MMA: gl.constexpr):
    COLUMNS: gl.constexpr = padded(MMA.widest)
    return gl.zeros([MMA.rows, COLUMNS], gl.float32, accumulator_layout(COLUMNS))


@gluon.jit
def multiply(accs, left, right, right_atoms, width, K_TILES: gl.constexpr, ADDS: gl.constexpr, MMA: gl.constexpr):
    """Starts a group of `wgmma`s, for so many K tiles and at least `width` columns. Unless `ADDS` it overwrites.

    `left` is where this consumer's rows start in the first K tile, and `right_atoms` the size of one part of a K tile.
    """
    HELD: gl.constexpr = accs[0].numel // 128
    spread = gl.full(accs[0].shape, 0, gl.int32, accs[0].type.layout)
    return gl.inline_asm_elementwise(
        _instructions(MMA, accs[0].shape[1], K_TILES, ADDS),
        _tied(len(accs) * HELD, 4 * HELD),
        accs + (spread + left, spread + right, spread + right_atoms, spread + width),  # noqa: RUF005
        (gl.float32,) * len(accs),
        is_pure=False,
        pack=HELD,
    )


@gluon.jit
def wait(accs, PENDING: gl.constexpr):
    """The accumulators, once no more than `PENDING` groups are under way."""
    HELD: gl.constexpr = accs[0].numel // 128
    return gl.inline_asm_elementwise(
        f"wgmma.wait_group.sync.aligned {PENDING};",
        _tied(len(accs) * HELD, 0),
        accs,
        (gl.float32,) * len(accs),
        is_pure=False,
        pack=HELD,
    )


@gluon.jit
def pinned(values):
    """The same float32 values. LLVM would otherwise put their arithmetic off, past the next wait or `wgmma`."""
    return gl.inline_asm_elementwise("", "=r,0", [values], gl.float32, is_pure=False, pack=1)
