"""Hopper's instructions as the attention kernel needs them, in inline PTX.

Gluon's tensors are powers of two, and a branch on their values is taken by a whole partition. So the kernel is written
for one thread, as in CUDA: a scalar is a register, and a matrix is the tuple of the thread's registers. Of each 8
columns of its warp's 16 rows, a thread holds two neighbours in the row `lane // 4`, and then the two 8 rows below.

Shared memory is named by byte addresses, and a matrix there is cut into strips whose rows are swizzled.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warptune.kernels.common.wgmma import SHARED_BASE

GRAIN = gl.constexpr(32)  # the keys by which a block can be narrowed
_ELECTED = "{ .reg .pred p; elect.sync _|p, -1; "


@gluon.constexpr_function
def _constraints(outputs, inputs):
    return ",".join([*(f"={kind}" for kind in outputs), *inputs, "~{memory}"])


@gluon.constexpr_function
def _repeated(item, count):
    return (item,) * count


@gluon.constexpr_function
def _listed(first, count):
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"


@gluon.jit
def _run(TEXT: gl.constexpr, KINDS: gl.constexpr, operands):
    """For its effect alone. The operands count from $1."""
    gl.inline_asm_elementwise(TEXT, _constraints("r", KINDS), operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def _word(TEXT: gl.constexpr, KINDS: gl.constexpr, operands):
    return gl.inline_asm_elementwise(TEXT, _constraints("r", KINDS), operands, gl.int32, is_pure=False, pack=1)


# Threads and warps


@gluon.jit
def thread():
    """Asked anew at each use, so that nothing that follows from it takes a register in the main loop."""
    return _word("mov.u32 $0, %tid.x;", "", ())


@gluon.jit
def warp():
    """ptxas would drop a shuffle here, and then take every branch on the result for a divergent one."""
    return _word("redux.sync.max.u32 $0, $1, -1;", "r", (thread() >> 5,))


@gluon.jit
def uniform(word):
    """The first lane's. ptxas then keeps what follows from it in the warp's uniform registers."""
    return _word("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "r", (word,))


@gluon.jit
def exchanged(value, LANES: gl.constexpr):
    """The value of the lane whose number differs by these bits."""
    word = _word("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "rn", (value.to(gl.int32, bitcast=True), LANES))
    return word.to(value.dtype, bitcast=True)


@gluon.jit
def any_lane(condition):
    TEXT: gl.constexpr = "{ .reg .pred p; setp.ne.u32 p, $1, 0; vote.sync.any.pred p, p, -1; selp.b32 $0, 1, 0, p; }"
    return _word(TEXT, "r", (condition.to(gl.int32),)) != 0


@gluon.jit
def reciprocal(value):
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [value], gl.float32, is_pure=True, pack=1)


@gluon.jit
def tanh(value):
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [value], gl.float32, is_pure=True, pack=1)


@gluon.jit
def larger_halves(one, other):
    return gl.inline_asm_elementwise("max.u16x2 $0, $1, $2;", "=r,r,r", [one, other], gl.int32, is_pure=True, pack=1)


@gluon.jit
def take_ticket(counter, last):
    """The counter's value, once for the warp. After `last` it is 0 again."""
    TEXT: gl.constexpr = (
        "{ .reg .pred p; .reg .b32 lane; mov.u32 lane, %laneid; setp.eq.u32 p, lane, 0; mov.u32 $0, 0; "
        "@p atom.relaxed.gpu.global.inc.u32 $0, [$1], $2; }"
    )
    return uniform(_word(TEXT, "lr", (counter, last)))


# Barriers

_INIT = gl.constexpr(_ELECTED + "@p mbarrier.init.shared::cta.b64 [$1], $2; }")
_EXPECT = gl.constexpr(_ELECTED + "@p mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2; }")
_ARRIVE = gl.constexpr(_ELECTED + "@p mbarrier.arrive.shared::cta.b64 _, [$1]; }")
_CHECK_BASE = gl.constexpr(
    f"{{ .reg .pred p; .reg .b32 at; mov.u32 at, global_smem; setp.ne.u32 p, at, {SHARED_BASE.value}; @p trap; }}"
)
_WAIT = gl.constexpr("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @!p bra again; }")


@gluon.jit
def check_shared_base():
    _run(_CHECK_BASE, "", ())


@gluon.jit
def init_barrier(barrier, arrivals):
    _run(_INIT, "rr", (barrier, arrivals))


@gluon.jit
def publish_shared():
    """Barriers and stores, to TMA and `wgmma`."""
    _run("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;", "", ())


@gluon.jit
def expect(barrier, size):
    """Arrives, and makes the barrier wait for so many bytes too."""
    _run(_EXPECT, "rr", (barrier, size))


@gluon.jit
def arrive(barrier):
    """Once for the warp."""
    _run(_ARRIVE, "r", (barrier,))


@gluon.jit
def wait(barrier, parity):
    _run(_WAIT, "rr", (barrier, parity))


@gluon.jit
def sync_named(barrier):
    """A named barrier of two warpgroups: this one waits, and the other only arrives."""
    _run("bar.sync $1, 256;", "r", (barrier,))


@gluon.jit
def arrive_named(barrier):
    _run("bar.arrive $1, 256;", "r", (barrier,))


# Loads and stores


@gluon.constexpr_function
def _tensor_map(parameter):
    return f".reg .b64 at; mov.b64 at, {parameter}; cvta.param.u64 at, at; "


@gluon.constexpr_function
def _prefetch(parameter):
    return _ELECTED + _tensor_map(parameter) + "@p prefetch.tensormap [at]; }"


@gluon.constexpr_function
def _copy(parameter, axes):
    name = f"cp.async.bulk.tensor.{axes}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    return f"{_ELECTED}{_tensor_map(parameter)}@p {name} [$1], [at, {_listed(3, axes)}], [$2]; }}"


@gluon.jit
def prefetch_descriptor(PARAMETER: gl.constexpr):
    _run(_prefetch(PARAMETER), "", ())


@gluon.jit
def copy(PARAMETER: gl.constexpr, address, barrier, corner):
    """Loads a box by TMA. The descriptor is the kernel's parameter of that name. `corner` starts with the column."""
    _run(_copy(PARAMETER, len(corner)), _repeated("r", 2 + len(corner)), (address, barrier) + corner)  # noqa: RUF005


_STORE_WORDS = gl.constexpr("st.shared.v4.b32 [$1], {$2, $3, $4, $5};")


@gluon.jit
def store_words(address, words):
    """Four."""
    _run(_STORE_WORDS, "rrrrr", (address,) + words)  # noqa: RUF005


@gluon.jit
def _four(TEXT: gl.constexpr, address):
    return gl.inline_asm_elementwise(TEXT, _constraints("rrrr", "r"), [address], (gl.int32,) * 4, False, 1)


@gluon.jit
def load_words(address):
    return _four("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", address)


@gluon.jit
def load_operand(address):
    """16 columns of a left operand. Each lane gives the address of 16 bytes: rows first, and then the other half."""
    return _four("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];", address)


@gluon.constexpr_function
def _storing(count):
    name, words = ("st.global.b32", "$3") if count == 1 else (f"st.global.v{count}.b32", _listed(3, count))
    return f"{{ .reg .pred p; setp.ne.u32 p, $2, 0; @p {name} [$1], {words}; }}"


@gluon.jit
def store(pointer, values, really):
    """One or two of 32 bits, whatever the pointer's type. Triton would store a scalar from one thread alone."""
    words = [value.to(gl.int32, bitcast=True) for value in values]
    operands = (pointer, really.to(gl.int32)) + words  # type: ignore[operator]  # noqa: RUF005
    _run(_storing(len(words)), "lrr" if len(words) == 1 else "lrrr", operands)


# Matrices

_WIDEN_BF16 = gl.constexpr("shl.b32 $0, $2, 16; and.b32 $1, $2, -65536;")
_WIDEN_F16 = gl.constexpr(
    "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
)


@gluon.constexpr_function
def _rounding(element):
    return f"cvt.rn.{element}x2.f32 $0, $2, $1;"


@gluon.jit
def rounded(matrix, ELEMENT: gl.constexpr):
    """In 16 bits, two to a register. That is also the order of a left operand in registers."""
    pairs = ()
    for index in gl.static_range(0, len(matrix), 2):
        pairs += (_word(_rounding(ELEMENT), "ff", (matrix[index], matrix[index + 1])),)
    return pairs


@gluon.jit
def widened(pairs, ELEMENT: gl.constexpr):
    TEXT: gl.constexpr = _WIDEN_BF16 if ELEMENT == "bf16" else _WIDEN_F16
    matrix = ()
    for index in gl.static_range(len(pairs)):
        matrix += gl.inline_asm_elementwise(TEXT, "=f,=f,r", [pairs[index]], (gl.float32, gl.float32), True, 1)
    return matrix


@gluon.constexpr_function
def _described(name, operand, swizzle, rows, step, transposed):
    """Makes the matrix descriptor of a step of 16 along the sum. Each strip of an operand has all its rows."""
    row = swizzle // 16  # in a descriptor's units
    strip, inside = divmod(2 * step, row)
    offset = 16 * step * row + (rows * row << 16) if transposed else strip * rows * row + inside + (1 << 16)
    high = 8 * row | {128: 1, 64: 2}[swizzle] << 30
    return f"add.u32 lo, ${operand}, {offset}; mov.b32 hi, {high}; mov.b64 {name}, {{lo, hi}};"


@gluon.constexpr_function
def _wgmma(element, columns, left, adds, majors):
    name = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{element}.{element}"
    return f"{name} {_listed(0, columns // 2)}, {left}, b, {adds}, 1, 1, {majors};"


@gluon.constexpr_function
def _by_keys(keys, chosen, case, start):
    """A group of `wgmma`s for all of a block's keys, or for as many as the operand `chosen` says, in whole `GRAIN`s."""
    lines = ["{ .reg .pred p; .reg .b32 lo, hi; .reg .b64 a, b;", start]
    fewer = range(GRAIN.value, keys, GRAIN.value) if chosen else ()
    lines += [f"setp.lt.s32 p, ${chosen}, {keys}; @p bra.uni n{fewer[0]};"] if fewer else []
    for count in keys, *fewer:
        lines.append(f"n{count}:")
        if count + GRAIN.value < keys:
            lines.append(f"setp.gt.s32 p, ${chosen}, {count}; @p bra.uni n{count + GRAIN.value};")
        lines += ["wgmma.fence.sync.aligned;", *case(count), "wgmma.commit_group.sync.aligned; bra.uni done;"]
    return "\n".join([*lines, "done: }"])


@gluon.constexpr_function
def _scores(element, swizzle, rows, keys, steps, left_words, narrows):
    """Operands: the scores; if it `narrows`, the same as inputs; the left operand; K's address; and the keys."""
    left = keys if narrows else keys // 2
    right = left + left_words

    def case(count: int):
        for step in range(steps):
            # With a constant, ptxas would give each width registers of its own, and run every `wgmma` alone.
            adds = "1" if step else "never" if narrows else "0"
            yield _described("b", right, swizzle, keys, step, False)
            if left_words == 1:
                yield _described("a", left, swizzle, rows, step, False)
                yield _wgmma(element, count, "a", adds, "0, 0")
            else:
                yield _wgmma(element, count, _listed(left + 4 * step, 4), adds, "0")

    return _by_keys(keys, right + 1 if narrows else None, case, f".reg .pred never; setp.eq.s32 never, ${right}, 0;")


@gluon.constexpr_function
def _output(element, swizzle, columns, keys):
    """Operands: the output, the same as inputs, the weights, V's address, and the keys."""
    right = columns + keys // 4

    def case(count: int):
        for step in range(count // 16):
            yield _described("b", right, swizzle, keys, step, True)
            yield _wgmma(element, columns, _listed(columns + 4 * step, 4), "1", "1")

    return _by_keys(keys, right + 1, case, "")


@gluon.constexpr_function
def _accumulating(count, tied, words):
    return _constraints("f" * count, [*map(str, range(count * tied)), *"r" * words])


@gluon.jit
def zeros(COUNT: gl.constexpr):
    matrix, zero = (), gl.cast(0.0, gl.float32)
    for _ in gl.static_range(COUNT):
        matrix += (zero,)
    return matrix


@gluon.jit
def start_scores(queries, keys, count, PLAN: gl.constexpr):
    """Starts Q @ K.T. Unless `count` is None only so many keys are multiplied, and the other scores are 0.

    `queries` are registers, or one address. Addresses are in units of 16 bytes.
    """
    K: gl.constexpr = PLAN.k
    NARROWS: gl.constexpr = count is not None
    TEXT: gl.constexpr = _scores(PLAN.element, K.swizzle, PLAN.q.rows, K.rows, PLAN.depth, len(queries), NARROWS)
    blank, operands = zeros(K.rows // 2) if NARROWS else (), queries + ((keys, count) if NARROWS else (keys,))
    KINDS: gl.constexpr = _accumulating(K.rows // 2, NARROWS, len(operands))
    return gl.inline_asm_elementwise(TEXT, KINDS, blank + operands, (gl.float32,) * (K.rows // 2), False, 1)


@gluon.jit
def start_output(acc, probs, values, count, PLAN: gl.constexpr):
    """Starts adding P @ V to `acc`, over the first `count` keys."""
    TEXT: gl.constexpr = _output(PLAN.element, PLAN.v.swizzle, 2 * len(acc), PLAN.v.rows)
    KINDS: gl.constexpr = _accumulating(len(acc), True, len(probs) + 2)
    return gl.inline_asm_elementwise(TEXT, KINDS, acc + probs + (values, count), (gl.float32,) * len(acc), False, 1)


@gluon.constexpr_function
def _waiting(pending):
    return f"wgmma.wait_group.sync.aligned {pending};"


@gluon.jit
def finish(matrix, PENDING: gl.constexpr):
    """The product, once no more than `PENDING` later ones are under way."""
    KINDS: gl.constexpr = _accumulating(len(matrix), True, 0)
    return gl.inline_asm_elementwise(_waiting(PENDING), KINDS, matrix, (gl.float32,) * len(matrix), False, 1)
