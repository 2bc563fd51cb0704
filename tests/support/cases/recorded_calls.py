"""Calls that are recorded and rebuilt in one process, which interprets Triton."""

import enum
import functools
import os
import random
import threading
from types import ModuleType
from typing import NamedTuple
from unittest import mock

import torch
import triton
import triton.language as tl
from support.cases.recorded_program import gather
from triton.tools.tensor_descriptor import TensorDescriptor

from warptune._recordings import gather_parts, header_of, members_of, read_call, start_recording
from warptune.kernels import Tolerance
from warptune.runtime import autotune
from warptune.runtime.autotuning.trials import Trials
from warptune.runtime.recording.children import rebuilt
from warptune.runtime.recording.objects import Decoder, Encoder

CPU = torch.device("cpu")
BLOCKS = [triton.Config({"BLOCK": block}) for block in (16, 32)]


def recorded(folder, program):
    start_recording(folder)
    with mock.patch.dict(os.environ, WARPTUNE_RECORD=str(folder), WARPTUNE_AUTOTUNE="never"):
        program()
    manifest = gather_parts(folder)
    return [read_call(folder, call) for call in manifest.calls], [each.reason for each in manifest.skipped]


def copied(value, all_values=False):
    encoder = Encoder(all_values)
    root = encoder.encode(value)
    encoder.finish()
    return Decoder(encoder.nodes, encoder.members, CPU, 0).decode(root), b"".join(encoder.members.values())


class Pair(NamedTuple):
    tensor: torch.Tensor
    shift: int


class Mode(enum.IntEnum):
    ADD = 1


@triton.constexpr_function
def doubled(value):
    return 2 * value


@triton.jit
def negated(values):
    return -values


helpers = ModuleType("helpers")
helpers.doubled, helpers.password = doubled, "never to be recorded"


@triton.jit(do_not_specialize=["n"])
def intricate(pair, source, out, n, THEN: tl.constexpr, MODE: tl.constexpr, BLOCK: tl.constexpr, TYPE=tl.float32):
    # A remark that is never to be recorded.
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(pair.tensor + places, places < n) + source.load([tl.program_id(0) * BLOCK])
    tl.atomic_add(out + places, THEN(values.to(TYPE)) + helpers.doubled(MODE) + pair.shift, places < n)


class Layer:
    def __init__(self):
        self.n, self.lock, self.password = 48, threading.Lock(), "never to be recorded"

    def grid(self, meta):
        return (self.blocks(meta["BLOCK"]),)

    def blocks(self, size):
        return -(-self.n // size)


def a_rebuilt_call_computes_the_same(folder):
    scale = 1

    def set_block(args, name):
        nonlocal scale  # It is only read.
        args[name].block_shape = [scale * args["BLOCK"]]

    hook = functools.partial(set_block, name="source")
    configs = [triton.Config({"BLOCK": block}, pre_hook=hook) for block in (16, 32, 64)]
    pruning = {"early_config_prune": lambda configs, *_, **__: configs[:2]}
    kernel = autotune(configs, ["n"], pruning, reset_to_zero=["out"], tolerance=Tolerance(1e-3))(intricate)
    x, out = torch.randn(48), torch.ones(48)
    arguments = Pair(x, 3), TensorDescriptor.from_tensor(x, [8]), out, 48, negated
    [archive], skipped = recorded(folder, lambda: kernel[Layer().grid](*arguments, MODE=Mode.ADD))
    assert skipped == []
    assert b"never to be" not in b"".join(members_of(archive).values())
    assert [config["BLOCK"] for config in header_of(archive).configs] == [16, 32]
    call, candidates = rebuilt(archive, CPU, 0)
    assert (type(call.tolerance), call.tuner.fn.kwargs["do_not_specialize"]) == (Tolerance, ["n"])
    assert call.args[0].tensor is call.args[1].base
    trials = Trials(call)
    for config in candidates.configs:
        written = trials.outputs(config).bits(trials.buffer_of("out")).view(torch.float32)
        torch.testing.assert_close(written, 5 - 2 * x)
        torch.testing.assert_close(written, out)


@triton.jit
def fill(out, start, BLOCK: tl.constexpr):
    tl.store(out + start + tl.arange(0, BLOCK), 1, tl.arange(0, BLOCK) < 8)


@triton.jit
def follow(table, BLOCK: tl.constexpr):
    tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 1.0)


def what_cannot_be_recorded_has_its_reason_and_still_runs(folder):
    lock, count, outs = threading.Lock(), 0, torch.zeros(6, 8)

    def counting(args, reset_only=False):
        nonlocal count
        count += 1

    def importing(args, reset_only=False):
        import pytest  # noqa: F401

    def program():
        autotune(BLOCKS, [])(fill)[lambda meta: (int(bool(lock)),)](outs[0], 0)
        autotune(BLOCKS, [], pre_hook=counting)(fill)[1,](outs[1], 0)
        autotune(BLOCKS, [], pre_hook=importing)(fill)[1,](outs[2], 0)
        autotune(BLOCKS, [], {"early_config_prune": lambda *_, **__: BLOCKS[:1]})(fill)[1,](outs[3], 0)
        autotune(BLOCKS, [])(fill)[eval("lambda meta: (1,)")](outs[4], 0)
        autotune(BLOCKS, [])(follow)[1,](torch.tensor([outs[5].data_ptr()]))
        autotune(BLOCKS, [])(fill)[0,](torch.zeros(0), 0)

    archives, reasons = recorded(folder, program)
    expected = ["uses lock: a lock has", "assigns to count", "`import pytest`", "one config", "source of <lambda>"]
    for words in [*expected, "hold addresses", "empty grid"]:
        assert sum(words in reason for reason in reasons) == 1, (words, reasons)
    assert (archives, list(folder.iterdir())) == ([], [])
    assert outs[:, 0].tolist() == [1] * 6


def a_key_is_recorded_again_until_a_call_has_data(folder):
    kernel, out = autotune(BLOCKS, [])(fill), torch.zeros(16)
    calls = [(0, 4), (1, 0), (1, 0), (1, 4), (1, 8)]
    archives, skipped = recorded(folder, lambda: [kernel[programs,](out, start) for programs, start in calls])
    assert (sorted(header_of(each).zeros for each in archives), skipped) == ([[], ["start"]], [])
    assert sorted(rebuilt(each, CPU, 0)[0].args[1] for each in archives) == [0, 4]


def recorded_space(folder):
    """Of 20 configs that pruning leaves, 4 are wrong and 4 crash. It changes half of the others."""

    def prune(configs, *_, **__):
        sound = [config for config in configs if config.kwargs["BLOCK"] < 256 and config.kwargs["FAULT"] == ""]
        faulty = [config for config in configs if config.kwargs["BLOCK"] in (8, 128) and config.kwargs["FAULT"]]
        for config in sound[::2]:
            config.num_stages = 1
        return sound + faulty

    space = {"BLOCK": [4, 8, 16, 32, 64, 128, 256], "FAULT": ["", "wrong", "crash"], "num_warps": [2, 4]}
    kernel = autotune(space=space, trials=14, key=["width"], prune_configs_by={"early_config_prune": prune})(gather.fn)
    arguments = torch.randn(9, 20), torch.tensor([7]), torch.zeros(1, 20), 20
    [archive], _ = recorded(folder, lambda: kernel[lambda meta: (1, triton.cdiv(20, meta["BLOCK"]))](*arguments))
    return archive


def views_keep_their_layouts_and_indices_their_values():
    chance = random.Random(0)
    kinds = [torch.int64, torch.int32, torch.uint8, torch.bool, torch.float16, torch.complex64, torch.float8_e4m3fn]
    for dtype in kinds * 6:
        base = torch.randint(0, 100, (24, 20, 12)).float().to(dtype)
        cuts = [[slice(chance.randrange(4), None, chance.randint(1, 2)) for _ in range(3)] for _ in range(2)]
        views = [base[tuple(cut)].permute(chance.sample(range(3), 3)) for cut in cuts]
        views += [base[0].expand(3, -1, -1), base[:0], base[1, 2, 3]]
        all_values = chance.random() < 0.3
        made = copied(views, all_values)[0]
        assert {each.untyped_storage().data_ptr() for each in made} == {made[0].untyped_storage().data_ptr()}
        for ours, theirs in zip(made, views, strict=True):
            for fact in ("size", "stride", "storage_offset"):
                assert getattr(ours, fact)() == getattr(theirs, fact)()
            assert ours.dtype == dtype
            if all_values or not (dtype.is_floating_point or dtype.is_complex):
                assert ours.tolist() == theirs.tolist()
    offsets = torch.tensor([0, 5, 9])
    assert copied(offsets[:-1])[0].as_strided([3], [1]).tolist() == [0, 5, 9]


def floats_keep_their_distribution_and_not_their_values():
    gates = -torch.rand(300_000) * 4
    gates[::4], gates[1::8] = 0, -torch.inf
    made, saved = copied(gates)
    assert len(saved) == 128 * 4
    assert not made.isnan().any()
    for below in (-torch.inf, -3, -1, -1e-9, 0):
        assert abs((made <= below).float().mean() - (gates <= below).float().mean()) < 0.02
    assert len(made.unique()) > 100_000
    weights = torch.randn(1 << 21).to(torch.float8_e4m3fn).view(torch.uint8)
    made, saved = copied(weights)
    assert len(saved) == 128
    assert 0.9 < made.view(torch.float8_e4m3fn).float().std() < 1.1
