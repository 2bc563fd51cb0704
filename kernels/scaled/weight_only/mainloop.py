"""A consumer's main loop, in PTX: each stage's weights are decoded in registers and handed to `wgmma`.

`wgmma` reads its left operand's registers while it runs. So the fragments come in batches that take turns: one is
decoded while the one before is multiplied. The stages and their barriers are those of `common/mainloop.py`.
"""

from types import SimpleNamespace

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warptune.kernels.common.mainloop import SLOTS
from warptune.kernels.common.wgmma import SHARED_BASE, zero_accumulator
from warptune.kernels.scaled.weight_only.decode import REGISTERS, decode_fragment, load_rows, scale_bytes

ATOM_BYTES = 1024
WIDTHS: tuple[int, ...] = (
    *range(8, 64, 8),
    *range(64, 257, 16),
)  # each has a loop of its own, which takes time to build
_SWIZZLE_128 = 64 | 1 << 30  # a matrix descriptor's high word: atoms 1,024 bytes apart
_BATCH = 4  # `wgmma`s: half a K tile, which is one swizzled row of the activations


@gluon.constexpr_function
def _decode(how, half):
    for step in range(_BATCH * half, _BATCH * (half + 1)):
        yield from decode_fragment(how, step)


@gluon.constexpr_function
def _multiply(how, half, columns):
    """Starts a batch, and waits for the one before."""
    held = ",".join(f"${register}" for register in range(columns // 2))
    yield "wgmma.fence.sync.aligned;"
    for step in range(_BATCH):
        fragment = ",".join(f"a{4 * (_BATCH * half + step) + register}" for register in range(4))
        yield f"add.u32 t, right{half}, {2 * step}; mov.b64 b, {{t, high}};"
        yield (
            f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{how.element}.{how.element} "
            f"{{{held}}}, {{{fragment}}}, b, 1, 1, 1, 0;"
        )
    yield "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;"


@gluon.constexpr_function
def _enter_stage(how, label):
    """Waits until it is full, reads the thread's weights, and decodes their first batch."""
    base = SHARED_BASE.value
    yield f"mad.lo.u32 full, slot, 8, {base}; mad.lo.u32 stage, slot, size, {base + ATOM_BYTES};"
    yield "add.u32 codes, stage, own0; add.u32 scales, stage, own1; add.u32 zeros, stage, own2;"
    yield f"{label}: mbarrier.try_wait.parity.shared::cta.b64 p, [full], phase; @!p bra.uni {label};"
    yield from load_rows(how)
    yield from _decode(how, 0)


@gluon.constexpr_function
def _loop(how, mma, columns):
    """For one width of the tile. The last step enters its own stage again, which saves a branch and a copy of the loop.

    Nothing is under way as it starts again. ptxas would take the registers of such a batch for live from the kernel's
    start, in the producer too, find no room, and run every `wgmma` alone.
    """
    yield f'n{columns}: .pragma "nounroll";'
    yield f"shr.u32 t, stage, 4; add.u32 right0, t, {2 * mma.left_atoms * ATOM_BYTES // 16 + (1 << 16)};"
    yield f"add.u32 right1, right0, half; add.u32 empty, full, {8 * SLOTS.value};"
    yield from _multiply(how, 0, columns)
    yield from _decode(how, 1)
    yield from _multiply(how, 1, columns)
    yield "add.s32 steps, steps, -1; setp.ne.u32 more, steps, 0; @more add.u32 slot, slot, 1;"
    yield "setp.eq.s32 p, slot, stages; @p mov.b32 slot, 0; @p xor.b32 phase, phase, 1;"
    yield from _enter_stage(how, f"wait{columns}")
    yield "wgmma.wait_group.sync.aligned 0; @elected mbarrier.arrive.shared::cta.b64 _, [empty];"
    yield f"@more bra.uni n{columns}; bra.uni done;"


@gluon.constexpr_function
def _program(how, mma, slab, held):
    """Operands: the accumulator, the same as an input, and a copy for each register of `accumulate`'s scalars."""
    position, stages, right_atoms, steps, width = (f"${(2 + each) * held}" for each in range(5))
    yield "{ .reg .b32 row, own<3>, slot, phase, stages, steps, size, half, stage, full, empty, high, right<2>;"
    yield f".reg .b64 b; .reg .pred p, more, elected; {REGISTERS}"
    # Of a consumer's 64 rows a warp has 16, and four neighbouring threads share a row.
    yield "mov.u32 t, %tid.x; bfe.u32 row, t, 2, 3; bfe.u32 c, t, 5, 2; mad.lo.u32 row, c, 16, row;"
    yield f"add.u32 row, row, {slab * mma.rows}; and.b32 t, t, 3; mad.lo.u32 t, row, 4, t; shl.b32 own0, t, 4;"
    yield f"mul.lo.u32 own1, row, {scale_bytes(how)}; mul.lo.u32 own2, row, {how.groups};"
    yield f"and.b32 slot, {position}, {SLOTS.value - 1}; and.b32 t, {position}, {SLOTS.value}; min.u32 phase, t, 1;"
    yield f"mad.lo.u32 size, {right_atoms}, {2 * ATOM_BYTES}, {2 * mma.left_atoms * ATOM_BYTES};"
    yield f"mul.lo.u32 half, {right_atoms}, {ATOM_BYTES // 16}; mov.b32 stages, {stages}; mov.b32 steps, {steps};"
    yield f"mov.b32 high, {_SWIZZLE_128}; elect.sync _|elected, -1;"
    yield from _enter_stage(how, "first")
    widths = [each for each in WIDTHS if mma.narrowest < each <= mma.widest or each == mma.narrowest == 8]
    cases = [min(each for each in widths if each >= least) for least in range(8, widths[-1] + 1, 8)]
    yield f"add.s32 t, {width}, -1; shr.u32 t, t, 3;"
    yield f"cases: .branchtargets {', '.join(f'n{each}' for each in cases)}; brx.idx.uni t, cases;"
    for each in widths:
        yield from _loop(how, mma, each)
    yield "done: }"


@gluon.constexpr_function
def _text(decoding, mma, slab, held):
    return "\n".join(_program(_plain(decoding), _plain(mma), slab, held))


@gluon.constexpr_function
def _plain(constants):
    return SimpleNamespace(**{name: getattr(value, "value", value) for name, value in vars(constants).items()})


@gluon.constexpr_function
def _constraints(held):
    return ",".join(["=f"] * held + [str(index) for index in range(held)] + ["r"] * 5 * held + ["~{memory}"])


@gluon.jit
def accumulate(stages, position, steps, width, SLAB: gl.constexpr, HOW: gl.constexpr, MMA: gl.constexpr):
    """The product of so many stages from `position` on, for at least `width` columns. Each is handed back."""
    acc = zero_accumulator(MMA)
    spread = gl.full(acc.shape, 0, gl.int32, acc.type.layout)
    return gl.inline_asm_elementwise(
        _text(HOW, MMA, SLAB, acc.numel // 128),
        _constraints(acc.numel // 128),
        (acc, spread + position, spread + stages.count, spread + stages.right_atoms, spread + steps, spread + width),
        gl.float32,
        is_pure=False,
        pack=acc.numel // 128,
    )
