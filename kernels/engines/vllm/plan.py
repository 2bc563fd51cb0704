"""`tune --model --engine vllm`: the problems that a model's layers pose to vLLM's Triton kernels."""

from collections.abc import Sequence

from warptune.kernels.engines.vllm.dense import BlockFp8Matmul
from warptune.kernels.engines.vllm.moe import FusedMoe
from warptune.kernels.engines.vllm.moe_problem import MoeProblem
from warptune.kernels.engines.vllm.tables import BATCH_SIZES
from warptune.kernels.models import Entry, Experts, Layer, Linear, Model
from warptune.records import Problem


def vllm_entries(model: Model, tokens: Sequence[int]) -> list[Entry]:
    """For these batch sizes, or else vLLM's."""
    return [_entry(model, layer, tokens or BATCH_SIZES) for layer in model.layers]


def _entry(model: Model, layer: Layer, batch_sizes: Sequence[int]) -> Entry:
    def covered(kernel: str, fields: Problem) -> Entry:
        return Entry(layer.name, layer.count, kernel, [{"m": m, **fields} for m in batch_sizes])

    def skipped(reason: str) -> Entry:
        return Entry(layer.name, layer.count, skipped=reason)

    if not isinstance(layer, Linear | Experts) or (isinstance(layer, Linear) and not layer.quantisation):
        return skipped("vLLM reads no config file for it")
    if layer.quantisation and layer.quantisation.format != "fp8_block":
        return skipped(f"no adapter covers {layer.quantisation}")
    if isinstance(layer, Linear):
        return covered(BlockFp8Matmul.name, {"n": layer.n, "k": layer.k})
    if layer.experts != layer.all_experts:
        return skipped("the adapter does not cover expert parallelism")
    # vLLM serves a float32 checkpoint in 16 bits.
    number_format = "fp8_block" if layer.quantisation else "float16" if model.dtype == "float16" else "bfloat16"
    shape = {"n": layer.intermediate, "k": layer.hidden, "experts": layer.experts, "top_k": layer.top_k}
    fields: Problem = {**shape, "format": number_format}
    if (block := MoeProblem.model_validate({"m": 1, **fields}).scale_block) and layer.intermediate % block:
        return skipped(f"{layer.intermediate} columns are no whole number of FP8 blocks; try a smaller --tp")
    return covered(FusedMoe.name, fields)
