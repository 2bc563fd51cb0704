"""The converters, against what each project's own code packs and reads back."""

from pathlib import Path

import pytest
import torch

from warptune.errors import InvalidInput
from warptune.kernels import dequantise, from_awq, from_compressed_tensors, from_gpt_oss, from_gptq

SAMPLES = torch.load(Path(__file__).with_name("checkpoints") / "samples.pt")
CONVERTERS = {"awq": from_awq, "gptq": from_gptq, "compressed_tensors": from_compressed_tensors}
AWQ, GPTQ, INTEGERS, FLOATS = (
    SAMPLES[name][0] for name in ("awq", "gptq", "compressed_tensors", "compressed_tensors mxfp4")
)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_gives_the_weights_that_its_project_reads(name):
    state, weights = SAMPLES[name]
    converted = CONVERTERS[name.split()[0]](**state)
    assert torch.equal(dequantise(converted, weights.dtype), weights)
    assert (converted.zero_points is not None) == (name in ("awq", "gptq") or "weight_zero_point" in state)


@pytest.mark.parametrize("name", SAMPLES)
def test_experts_may_be_stacked(name):
    convert, state = CONVERTERS[name.split()[0]], SAMPLES[name][0]
    other = {key: tensor.flip(0) if tensor.dim() == 2 else tensor for key, tensor in state.items()}
    stacked = convert(**{key: torch.stack([state[key], other[key]]) for key in state})
    assert torch.equal(dequantise(stacked), torch.stack([dequantise(convert(**each)) for each in (state, other)]))


def test_gpt_oss_blocks_give_the_weights_that_transformers_reads():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (3, 10, 5, 16), dtype=torch.uint8, generator=generator)
    scales = torch.randint(100, 150, (3, 10, 5), dtype=torch.uint8, generator=generator)
    assert torch.equal(
        dequantise(from_gpt_oss(blocks, scales), torch.bfloat16), convert_moe_packed_tensors(blocks, scales)
    )


def test_gptq_v2_stores_its_zero_points_as_they_are():
    v2 = GPTQ | {"qzeros": GPTQ["qzeros"] + 0x11111111}
    assert torch.equal(dequantise(from_gptq(**v2, checkpoint_format="gptq_v2"), torch.float16), SAMPLES["gptq"][1])


def test_a_gptq_zero_point_of_0_is_stored_as_15():
    assert not from_gptq(**GPTQ | {"qzeros": torch.full_like(GPTQ["qzeros"], -1)}).zero_points.any()


def test_zero_points_that_borrowed_from_each_other_are_restored_as_the_docs_say():
    wanted = torch.tensor([0, 5, 0, 0, 15, 1, 9, 0])
    stored = ((wanted << torch.arange(0, 32, 4)).sum() - 0x11111111).int().expand_as(GPTQ["qzeros"])
    converted = from_gptq(**GPTQ | {"qzeros": stored + 0x11111111}, checkpoint_format="gptq_v2")
    assert converted.zero_points[0, :8, 0].tolist() == wanted.tolist()


@pytest.mark.parametrize(
    ("k", "size", "given"),
    [(512, 256, None), (522, 128, None), (520, 192, 192), (192, 96, 96), (192, 128, 128), (200, 200, -1)],
)
def test_longer_groups_and_a_short_last_one_keep_their_scales(k, size, given):
    scales = torch.arange(1.0, 1 + -(-k // size))[:, None].expand(-1, 8).half()
    ones, zeros = torch.full((k, 1), 0x11111111, dtype=torch.int32), torch.zeros(len(scales), 1, dtype=torch.int32)
    weights = dequantise(from_awq(ones, zeros, scales, group_size=given))
    assert torch.equal(weights, scales.float().repeat_interleave(size, 0)[:k])


@pytest.mark.parametrize("unset", [torch.empty(0), torch.full((128,), -1), torch.arange(128) // 64])
def test_group_indices_that_reorder_nothing_are_taken(unset):
    assert from_compressed_tensors(**INTEGERS, weight_g_idx=unset).k == 128


@pytest.mark.parametrize(
    ("convert", "arguments", "reason"),
    [
        (from_gptq, GPTQ | {"g_idx": GPTQ["g_idx"].flip(0)}, "activation reordering"),
        (from_gptq, GPTQ | {"checkpoint_format": "marlin"}, "'marlin' is not supported"),
        (from_gptq, GPTQ | {"qzeros": GPTQ["qzeros"].repeat(1, 2)}, "in 4 bits"),
        (from_gptq, GPTQ | {"g_idx": GPTQ["g_idx"][1:]}, "an entry for each of k = 96"),
        (from_gptq, GPTQ | {"group_size": 64}, "does not give the 3 scales"),
        (from_awq, AWQ | {"version": "gemv"}, "'gemv' is not supported"),
        (from_awq, AWQ | {"qweight": AWQ["qweight"].repeat(1, 2)}, "in 4 bits"),
        (from_awq, AWQ | {"scales": AWQ["scales"].float()}, "not torch.float32"),
        (from_awq, AWQ | {"qweight": AWQ["qweight"][:48]}, "groups of 16 are not supported"),
        (from_awq, AWQ | {"qweight": AWQ["qweight"].repeat(3, 1)}, "give group_size"),
        (from_awq, AWQ | {"qweight": AWQ["qweight"].repeat(6, 1)[:520]}, "give group_size"),  # 192, 224 or 256
        (from_awq, AWQ | {"qweight": AWQ["qweight"].repeat(3, 1)[:200]}, "give group_size"),
        (from_awq, AWQ | {"qzeros": None}, "qzeros must be a tensor"),
        (from_compressed_tensors, INTEGERS | {"weight_g_idx": torch.arange(128) % 2}, "activation reordering"),
        (from_compressed_tensors, INTEGERS | {"weight_shape": [12, 64]}, "in 4 bits"),
        (from_compressed_tensors, INTEGERS | {"weight_shape": None}, "give weight_shape"),
        (from_compressed_tensors, FLOATS | {"weight_scale": torch.ones(12, 6).to(torch.float8_e4m3fn)}, "not NVFP4"),
        (from_gpt_oss, {"blocks": FLOATS["weight_packed"], "scales": FLOATS["weight_scale"]}, "32 values in 16 bytes"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_is_not_supported_is_refused_by_name(convert, arguments, reason):
    with pytest.raises(InvalidInput, match=reason):
        convert(**arguments)
