"""What attention's results are judged by, and its configs. Nothing here launches a kernel."""

import heapq
import math

import pytest
import torch
from support.cases.attention import CASES, case, decode, registry

from warptune.errors import InvalidInput
from warptune.kernels.attention import reference
from warptune.kernels.attention.hopper import configs as hopper_space
from warptune.kernels.attention.hopper import tiling
from warptune.kernels.attention.inputs import random_tensors
from warptune.kernels.attention.portable import configs as portable_space
from warptune.kernels.attention.portable import configs as portable_starts
from warptune.kernels.attention.portable.tiling import split_count
from warptune.kernels.core.problems import parse_problem, problem_key
from warptune.kernels.core.targets import TARGETS, nominal_device
from warptune.records import Device
from warptune.tuner.measure.verify import Expectation

PLAIN = {name: each for name, each in CASES.items() if "twist" not in each.fields}
HOPPER = nominal_device("sm_90")


@pytest.fixture
def kernel():
    return registry().get("attention")


def made(each):
    problem = parse_problem(registry().get("attention"), each.fields)
    torch.manual_seed(0)
    return problem, random_tensors(problem, torch.device("cpu"))


@pytest.mark.parametrize(
    ("fields", "picture"),
    [
        ({"q_len": 2, "kv_len": 4, "causal": True}, "xxx. xxxx"),
        ({"q_len": 4, "kv_len": 2, "causal": True}, ".. .. x. xx"),
        ({"q_len": 3, "kv_len": 5, "causal": True, "window": 2}, ".xx.. ..xx. ...xx"),
        ({"q_len": 3, "kv_len": 5, "window": 2}, ".xxx. ..xxx ...xx"),
    ],
)
def test_the_last_query_lines_up_with_the_last_key(fields, picture):
    [seen] = reference.visible(*made(case(**fields))).tolist()
    assert " ".join("".join(".x"[key] for key in row) for row in seen) == picture


@pytest.mark.parametrize("each", PLAIN.values(), ids=PLAIN)
def test_the_baselines_and_the_cost_agree_with_the_reference(kernel, each):
    problem, tensors = made(each)
    expected, _ = reference.attention(problem, tensors)
    baselines = kernel.baselines(problem, *tensors[2:])
    assert baselines
    for call in baselines.values():
        found = call().float()
        if found.shape != expected.shape:
            found = reference.repacked(found, tensors.q_offsets, tensors.q)
        # A baseline that rounds its scores, or a cache that it has scaled, to 16 bits is coarser.
        coarse = problem.fp8 or "unfused" in baselines
        torch.testing.assert_close(found, expected, atol=2**-3 if coarse else 2**-6, rtol=2**-7)
    if problem.packed:
        problem, tensors = reference.unpacked(problem, tensors)
    pairs = problem.heads * int(reference.visible(problem, tensors).expand(problem.batch, -1, -1).sum())
    assert kernel.cost(made(each)[0]).flops == 2 * pairs * (problem.head_dim + problem.v_head_dim)


def test_the_reference_is_the_same_in_pieces(monkeypatch):
    problem, tensors = made(case(batch=4, heads=2, lengths=True, causal=True, page_size=16))
    whole = reference.attention(problem, tensors)
    monkeypatch.setattr(reference, "_ELEMENTS_AT_ONCE", 1000)
    torch.testing.assert_close(reference.attention(problem, tensors), whole, atol=1e-4, rtol=0)


def test_rows_that_see_no_key_are_zeros_and_unused_inputs_are_nan():
    problem, tensors = made(case(batch=4, lengths=True, page_size=16))
    out, lse = reference.attention(problem, tensors)
    assert not out[2:].any()
    assert (lse[2:] == -math.inf).all()
    assert int(tensors.v[..., 0].isfinite().sum()) == int(tensors.kv_lengths.sum())
    assert int(tensors.pages[2].min()) > len(tensors.k)


@pytest.mark.parametrize("wrong", [{"window": 511}, {"window": 513}, {"causal": False}])
def test_the_tolerance_catches_a_wrong_mask(kernel, wrong):
    problem, tensors = made(case(q_len=512, kv_len=1200, causal=True, window=512))
    right, other = (reference.attention(each, tensors)[0] for each in (problem, problem.model_copy(update=wrong)))
    expectation = Expectation("out", right.bfloat16(), right, kernel.tolerance(problem))
    assert expectation.mismatch(right.bfloat16()) is None
    assert expectation.mismatch(other.bfloat16())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"heads": 8, "kv_heads": 3}, "kv_heads must divide heads"),
        ({"v_head_dim": 128}, "v_head_dim may be at most head_dim"),
        ({"head_dim": 36}, "head_dim is 36"),
        ({"dtype": "fp32"}, "dtype is"),
        ({"kv_dtype": "fp16"}, "kv_dtype must be FP8, or bfloat16"),
        ({"packed": True, "left_padding": True}, "no left padding"),
        ({"packed": True, "lengths": True}, "lengths only for a paged cache"),
        ({"softcap": 1e-30}, "softcap must be 0 or at least"),
    ],
)
def test_a_bad_problem_is_refused(kernel, fields, message):
    with pytest.raises(InvalidInput, match=message):
        parse_problem(kernel, case(**fields).fields)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale": 0}, "the scale must be positive, not 0"),
        ({"k": torch.empty(1, 1, 72, 68, dtype=torch.bfloat16)[..., :64]}, "strides in whole 16 bytes"),
    ],
)
def test_inputs_that_would_give_wrong_results_are_refused(kernel, change, message):
    problem, tensors = made(case())
    with pytest.raises(ValueError, match=message):
        kernel.launch(problem, case().portable_config(HOPPER), tensors.out, *tensors._replace(**change)[2:])


@pytest.mark.parametrize("device", [*map(nominal_device, TARGETS), Device(name="old", target="sm_75", sm_count=40)])
def test_every_head_dim_has_a_legal_default(kernel, device):
    latent, fp8 = {"head_dim": 576, "v_head_dim": 512, "latent": True, "heads": 128}, {"kv_dtype": "float8_e4m3fn"}
    heads = [{"head_dim": dim} for dim in (*range(32, 577, 24), 576)] + [latent, latent | fp8, latent | {"heads": 16}]
    for fields in heads + [{"head_dim": dim} | fp8 for dim in range(32, 577, 112)]:
        for q_len in 1, 4096:
            space = decode(q_len=q_len, kv_len=4096, page_size=16, **fields).space(device)
            assert space.rejects(kernel.default(space.problem, device)) is None, (fields, q_len)


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ({"left_padding": True}, "take left padding"),
        ({"packed": True}, "take packed sequences"),
        ({"softcap": 30.0}, "cap the scores"),
        ({"sinks": True}, "take sinks"),
        ({"kv_dtype": "float8_e5m2"}, "read an FP8 cache"),
    ],
)
def test_blackwell_says_which_option_it_lacks(kernel, option, reason):
    sizes, device = {"q_len": 512, "kv_len": 512}, nominal_device("sm_100")
    config = case(**sizes).space(device).complete({"implementation": "blackwell"})
    space = case(**sizes, **option).space(device)
    assert space.rejects(config) == f"it does not {reason}"
    assert space.rejects(kernel.default(space.problem, device)) is None


@pytest.mark.parametrize(
    ("fields", "columns"), [({"head_dim": 224}, 704), ({"head_dim": 160, "kv_dtype": "float8_e4m3fn"}, 832)]
)
def test_a_portable_config_must_fit_into_tensor_memory(kernel, fields, columns):
    """The columns are those of Triton 3.6's builds."""
    space = case(batch=64, q_len=2048, kv_len=2048, **fields).space(nominal_device("sm_100"))
    assert space.rejects(default := space.default()) is None
    assert f"{columns} columns of tensor memory" in space.rejects(default | {"block_n": 64})


@pytest.mark.parametrize(
    ("fields", "strip"),
    [
        ({"batch": 1}, 128),
        ({"batch": 4}, 128),
        ({"batch": 5}, 32),
        ({"batch": 9, "kv_heads": 8}, 32),
        ({"lengths": True}, 32),
    ],
)
def test_a_head_is_padded_only_where_each_program_has_its_own_sm(kernel, fields, strip):
    problem = decode(**{"batch": 2, "heads": 32, "kv_heads": 32, "kv_len": 9000, "head_dim": 96} | fields)
    problem = problem.space(HOPPER).problem
    default = kernel.default(problem, HOPPER)
    assert default["block_d"] == strip
    assert strip < 96 or 32 * problem.batch * split_count(problem, default, HOPPER) <= HOPPER.sm_count


def test_the_options_leave_the_keys_of_plain_problems_as_they_were(kernel):
    problem = parse_problem(kernel, case(layout="bhsd", kv_dtype="bf16", softcap=0, packed=False).fields)
    assert problem_key(problem) == '{"batch":1,"head_dim":64,"heads":1,"kv_len":72,"q_len":40}'


def test_decode_starts_with_many_candidates_that_occupy_the_sms(kernel):
    for fields in kernel.suites()["decode"] + kernel.suites()["paged"]:
        problem = parse_problem(kernel, fields)
        starts = list(portable_starts.starts(problem, HOPPER))
        assert len(starts) >= 8
        for config in starts:
            assert not portable_space.skips(problem, config, HOPPER)
            assert problem.batch * problem.kv_heads * split_count(problem, config, HOPPER) >= 128


def test_prefill_starts_with_orders_that_keep_all_sms_equally_busy(kernel):
    for fields in kernel.suites()["prefill"][:3]:
        problem = parse_problem(kernel, fields)
        config = next(hopper_space.starts(problem, HOPPER))
        tiles, queries = tiling.tile_count(problem, config), tiling.tile_queries(problem, config)
        rows, keys = -(-problem.q_len // queries), [0] * HOPPER.sm_count
        for tile in range(tiles):  # each goes to the SM that is free first
            heapq.heapreplace(keys, keys[0] + (rows - tile // config["band"] % rows) * queries)
        assert max(keys) < 1.02 * sum(keys) / len(keys), (fields, config)
