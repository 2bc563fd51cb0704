"""A warm call must hand the driver what the launcher would. A stand-in takes the launches, so nothing runs."""

import gc
import weakref
from functools import partial

import pytest
import torch
import triton
from support.emulator.driver import recording_driver
from torch.utils._pytree import tree_leaves

from warptune import InvalidInput
from warptune.kernels import quantise
from warptune.kernels.common.tma import Shifted
from warptune.kernels.core.targets import nominal_device
from warptune.kernels.lookup.rank import best
from warptune.runtime import attention, grouped_matmul, matmul, scaled_matmul, warmup
from warptune.runtime.bounded_cache import BoundedCache
from warptune.runtime.lookup import resolver
from warptune.runtime.lookup.resolver import Configs, configs, registry, use
from warptune.runtime.lookup.snapshot_file import Snapshot
from warptune.runtime.ops.op import _signatures, forget_signatures

pytestmark = pytest.mark.compiles
SPLIT = {"implementation": "hopper", "split_k": 2}


@pytest.fixture
def gpu():
    with recording_driver() as driver:
        yield driver


def new(*shape, dtype=torch.bfloat16, shift=0):
    """It starts `shift` elements after a cache line does."""
    memory = torch.zeros(torch.Size(shape).numel() * dtype.itemsize + 256, dtype=torch.uint8)
    start = -memory.data_ptr() % 128 + shift * dtype.itemsize
    return memory[start : start + len(memory) - 256].view(dtype).view(shape)


def on_lines(operand):
    def moved(tensor):
        return new(tensor.numel(), dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())

    return operand._replace(**{name: moved(each) for name, each in operand._asdict().items() if torch.is_tensor(each)})


def scaled_operands(name):
    return on_lines(quantise(new(64, 256), name)), on_lines(quantise(new(256, 128), name, weights=True))


def fused(a, weight, bias, residual, **options):
    return matmul(a, weight.T, bias=bias, residual=residual, epilogue="swiglu", **options)


def fused_operands():
    return new(2, 32, 512), new(256, 512), new(256), new(2, 32, 128)


def heads():
    return new(1, 256, 8, 128).transpose(1, 2).split([4, 2, 2], 1)


# Each has a function, and what makes new operands for it.
CASES = {
    "gemv": (lambda a, b: matmul(a, b.T), lambda: (new(1, 512), new(256, 512))),
    "default": (fused, fused_operands),
    "split": (lambda *given: fused(*given, config=SPLIT), fused_operands),
    "portable": (lambda *given: fused(*given, config={"implementation": "portable", "loads": "tma"}), fused_operands),
    "unaligned": (matmul, lambda: (new(64, 65, shift=1)[:, :63], new(63, 40, shift=3))),
    "repacked": (
        lambda a, b: matmul(a, b.T, config={"implementation": "hopper", "repack": True}),
        lambda: (new(256, 520), new(256, 520)),
    ),
    "fp8": (scaled_matmul, lambda: scaled_operands("fp8_block")),
    "nvfp4": (scaled_matmul, lambda: scaled_operands("nvfp4")),
    "widened": (partial(scaled_matmul, config={"implementation": "widened"}), lambda: scaled_operands("nvfp4")),
    "grouped": (grouped_matmul, lambda: (new(64, 256), new(4, 128, 256).mT, new(4, dtype=torch.int32))),
    "prefill": (lambda *given: attention(*given, causal=True, lse=True), heads),
    "decode": (attention, lambda: (new(1, 8, 1, 128), new(1, 2, 2048, 128), new(1, 2, 2048, 128))),
}


class Comparison:
    """Memory that outlives a call must have the same address in both. An allocation must map to one of its size."""

    def __init__(self, lasting, allocated):
        self._lasting = {each.untyped_storage().data_ptr() for each in tree_leaves(lasting) if torch.is_tensor(each)}
        self._sizes = {each.data_ptr(): each.untyped_storage().nbytes() for each in allocated}
        self.moved = {}

    def check(self, plain, replayed):
        if torch.is_tensor(plain):
            storage = plain.untyped_storage()
            base = replayed - (plain.data_ptr() - storage.data_ptr())
            if storage.data_ptr() in self._lasting:
                assert base == storage.data_ptr()
            else:
                assert self.moved.setdefault(storage.data_ptr(), base) == base
                assert self._sizes[base] == storage.nbytes()
        elif isinstance(plain, Shifted):
            self.check(plain.tensor, replayed - plain.offset)
        elif isinstance(plain, tuple):
            for pair in zip(plain, replayed, strict=True):
                self.check(*pair)
        elif hasattr(plain, "block_shape"):
            assert type(replayed) is type(plain)
            assert vars(replayed) | {"base": replayed.base.dtype} == vars(plain) | {"base": plain.base.dtype}
            self.check(plain.base, replayed.base.data_ptr())
        else:
            assert replayed == plain


def check_replay(gpu, function, operands):
    replayed_outputs, replayed = gpu.watch(lambda: function(*operands))
    comparison = Comparison((operands, gpu.counters[gpu.stream]), gpu.allocated)
    forget_signatures()
    plain_outputs, plain = gpu.watch(lambda: function(*operands))
    assert plain
    for theirs, ours in zip(plain, replayed, strict=True):
        assert (theirs.by_launcher, ours.by_launcher) == (True, False)
        assert ours[:4] == theirs[:4]
        comparison.check(theirs.arguments, ours.arguments)
    assert len(set(comparison.moved.values())) == len(comparison.moved)
    for theirs, ours in zip(tree_leaves(plain_outputs), tree_leaves(replayed_outputs), strict=True):
        assert (ours.shape, ours.stride(), ours.dtype) == (theirs.shape, theirs.stride(), theirs.dtype)
        assert ours.is_inference() == theirs.is_inference()
        assert ours.data_ptr() == comparison.moved[theirs.data_ptr()]


def warm(function, operands):
    function(*operands)
    function(*operands)


def uses_the_launcher(gpu, call):
    return all(started.by_launcher for started in gpu.watch(call)[1]) and bool(gpu.started)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_replay_on_other_tensors_and_another_stream_gives_the_launchers_arguments(gpu, case, mode):
    function, operands = CASES[case]
    with mode():
        warm(function, recorded := operands())
        gpu.stream += 1
        check_replay(gpu, function, operands())
    del recorded


def test_each_width_replays_its_own_boxes_and_the_outputs_shifted_base(gpu):
    tile = {"implementation": "hopper", "swap": False, "block_m": 128, "store": "tma", "split_k": 1}
    calls = {width: partial(matmul, config=tile | {"block_n": width}) for width in (136, 200)}
    for call in calls.values():
        warm(call, (new(256, 256), new(3400, 256).T))
    for width, call in calls.items():
        out, [started] = gpu.watch(partial(call, new(256, 256), new(3400, 256).T))
        assert not started.by_launcher
        assert [box[0] for box in started.boxes] == [128, width, 1]
        assert started.arguments[3].base.data_ptr() == out.data_ptr() - 256 * (3400 + 1) * out.itemsize


def test_inputs_that_were_one_tensor_need_not_stay_so(gpu):
    square = new(128, 128)
    warm(matmul, (square, square))
    check_replay(gpu, matmul, (new(128, 128), new(128, 128)))


def test_the_dispatcher_reaches_the_replay_too(gpu):
    a, b = new(64, 128).requires_grad_(), new(128, 128)
    warm(matmul, (a, b))
    check_replay(gpu, matmul, (a, b))


@pytest.mark.parametrize(
    "changed",
    [lambda: new(64, 128, shift=8), lambda: new(64, 192)[:, :128], lambda: new(65, 128), lambda: new(128, 64).T],
    ids=["alignment", "stride", "shape", "layout"],
)
def test_another_signature_goes_to_the_launcher(gpu, changed):
    warm(matmul, (new(64, 128), b := new(128, 128)))
    assert uses_the_launcher(gpu, lambda: matmul(changed(), b))


def test_so_does_a_change_of_float32_precision(gpu, request):
    settings = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, settings, "fp32_precision", settings.fp32_precision))
    warm(matmul, operands := (new(64, 64, dtype=torch.float32), new(64, 64, dtype=torch.float32)))
    settings.fp32_precision = "tf32"
    assert uses_the_launcher(gpu, lambda: matmul(*operands))
    assert "tf32" in str(gpu.started[0].arguments[-1])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("a", [lambda: new(64, 256)[:, ::2], lambda: new(8, 8, 128).transpose(0, 1)])
def test_a_call_that_copies_is_never_replayed(gpu, a, mode):
    with mode():
        warm(matmul, operands := (a(), new(128, 128)))
        assert uses_the_launcher(gpu, lambda: matmul(*operands))


def test_a_capture_does_not_get_the_streams_counters(gpu, monkeypatch):
    function, operands = CASES["split"]
    warm(function, operands())
    monkeypatch.setattr("warptune.runtime.ops.launch_replay.is_capturing", lambda device: True)
    assert uses_the_launcher(gpu, lambda: function(*operands()))


def test_deterministic_algorithms_fill_what_a_replay_leaves_unset(gpu, request):
    function, operands = CASES["grouped"]
    warm(function, operands())
    request.addfinalizer(partial(torch._C._set_deterministic_algorithms, False))
    torch._C._set_deterministic_algorithms(True)
    out, [started] = gpu.watch(lambda: function(*operands()))
    assert not started.by_launcher
    assert out.isnan().all()


def test_a_profilers_hook_hears_of_every_launch(gpu, monkeypatch):
    warm(matmul, operands := (new(64, 128), new(128, 128)))
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [print])
    assert uses_the_launcher(gpu, lambda: matmul(*operands))


def test_a_recording_keeps_no_memory_alive(gpu):
    function, operands = CASES["split"]
    function(*(given := operands()))
    storages = [weakref.ref(each.untyped_storage()) for each in (function(*given), *given)]
    del given
    gpu.watch(gc.collect)
    assert [storage() for storage in storages] == [None] * 5


def test_a_recording_keeps_its_binaries_loaded(gpu):
    warm(matmul, (new(1, 512), new(256, 512).T))
    [known] = _signatures.values()
    assert gpu.started[-1].binary in gc.get_referents(*vars(known.replay).values())


def test_warmup_builds_what_the_first_call_runs(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    shapes = {"m": 64, "n": 256, "k": 512, "epilogue": "swiglu", "bias": True, "residual": True}
    prefill = {"batch": 1, "heads": 4, "kv_heads": 2, "q_len": 256, "kv_len": 256, "head_dim": 128, "layout": "bshd"}
    answers, started = gpu.watch(lambda: warmup({"matmul": [shapes], "attention": [prefill]}))
    assert ([answer.match for answer in answers], started) == (["default"] * 2, [])
    built = list(gpu.built)
    fused(*fused_operands())
    attention(*heads())
    assert sorted(id(each.binary) for each in gpu.started) == sorted(map(id, built))  # Built in any order.


def concatenated(length, dim=64, **options):
    return new(2, 8, 1, dim), new(2, 2, length, dim, **options), new(2, 2, length, dim, **options)


def sliced(length):
    return new(1, 8, 1, 128), *(new(1, 1200, 2, 128).transpose(1, 2)[:, :, :length] for _ in "kv")


def latent(length):
    return new(1, 16, 1, 576), (k := new(1, 1, length, 576)), k[..., :512]


POINTERS = {"implementation": "portable", "loads": "pointer"}
GROWING = {
    "concatenated": (attention, concatenated),
    "sliced": (attention, sliced),
    "by pointers": (partial(attention, config=POINTERS), concatenated),
    "latent": (attention, latent),
    "FP8": (
        lambda *given: attention(*given[:3], k_scale=given[3], v_scale=given[3]),
        lambda length: (*concatenated(length, dtype=torch.float8_e4m3fn), new(2, dtype=torch.float32)),
    ),
}


@pytest.mark.parametrize(("function", "operands"), GROWING.values(), ids=GROWING)
def test_a_growing_cache_is_replayed_with_the_launchers_arguments(gpu, function, operands):
    for length in 1030, 1031:
        function(*operands(length))
    check_replay(gpu, function, operands(1035))


def test_a_growing_cache_builds_once_and_seldom_reaches_the_launcher(gpu):
    use(Configs(Snapshot([], [])))  # so that no stored result comes near
    q, k, v = concatenated(4096)
    attention(q, k[:, :, :2], v[:, :, :2])
    built, lengths = len(gpu.built), range(3, 1200)
    slow = [n for n in lengths if uses_the_launcher(gpu, lambda n=n: attention(q, k[:, :, :n], v[:, :, :n]))]
    for length in 1, 63, 64, 65, 4095:
        attention(*concatenated(length))
    assert len(gpu.built) == built
    assert slow == [3] + [n for n in lengths if n > 64 and n % 64 in (1, 2)]


@pytest.mark.parametrize(
    "changed",
    [
        lambda q, k, v: (q, k, k[..., :32]),
        lambda q, k, v: (q, k[:1].expand_as(k), v[..., :32]),
        lambda q, k, v: (q, k.as_strided(k.shape, (4100, 68, 64, 1)), v[..., :32]),
    ],
    ids=["latent", "broadcast", "unaligned"],
)
def test_a_cache_of_another_kind_does_not_get_a_neighbours_replay(gpu, changed):
    q, k, v = concatenated(1030)
    warm(attention, (q, k, v[..., :32]))
    assert uses_the_launcher(gpu, lambda: attention(*changed(*concatenated(1031))))
    with pytest.raises(InvalidInput, match="v must have the shape"):
        attention(q, k, v[:, :, :1029, :32])


def test_a_length_with_a_config_of_its_own_keeps_it_among_its_neighbours(gpu):
    fields = {"batch": 2, "heads": 8, "kv_heads": 2, "q_len": 1, "kv_len": 1033, "head_dim": 64}
    _, usual = Configs(Snapshot([], [])).answer(registry().get("attention"), fields, nominal_device("sm_90"))
    use(Configs(Snapshot([usual.model_copy(update={"config": usual.config | {"block_n": 16}})], [])))
    binaries = [gpu.watch(partial(attention, *concatenated(n)))[1][0].binary for n in range(1030, 1037)]
    assert [binary is binaries[0] for binary in binaries] == [n != 1033 for n in range(1030, 1037)]


def test_new_token_counts_share_their_lookups(gpu, monkeypatch):
    use(Configs(Snapshot([], [])))
    asked = []
    monkeypatch.setattr(resolver, "best", lambda query, stores: asked.append(query.sizes) or best(query, stores))
    for tokens in range(1025, 1088, 7):
        attention(*(new(1, heads, tokens, 64) for heads in (4, 2, 2)), causal=True)
    assert asked == [{"batch": 1, "q_len": 1088, "kv_len": 1088}]
    assert [each.problem["q_len"] for each in configs().answers()] == list(range(1025, 1088, 7))


def test_a_full_cache_drops_its_oldest_entry():
    cache = BoundedCache(2)
    for key in "abbc":
        cache.put(key, 1)
    assert list(cache) == ["b", "c"]
