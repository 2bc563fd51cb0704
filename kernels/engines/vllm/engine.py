"""vLLM as an `Engine`: which of a model's layers its Triton kernels run, and with which problems."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from warptune.kernels.engines.engine import Engine, Export
from warptune.kernels.engines.vllm.config_files import BATCH_SIZES
from warptune.kernels.engines.vllm.dense import BlockFp8Matmul
from warptune.kernels.engines.vllm.export import config_files, instructions
from warptune.kernels.engines.vllm.installed import package_folder
from warptune.kernels.engines.vllm.loading import check_loadable
from warptune.kernels.engines.vllm.moe import FusedMoe, MoeProblem
from warptune.kernels.models.layers import Experts, Layer, Linear, Model
from warptune.kernels.models.workload import LayerPlan
from warptune.records import Problem, Result


class Vllm(Engine):
    def check_installed(self) -> None:
        package_folder()

    def plan(self, model: Model, tokens: Sequence[int]) -> list[LayerPlan]:
        check_loadable(model)
        return [_plan_layer(model, layer, tokens or BATCH_SIZES) for layer in model.layers]

    def export(self, results: Iterable[Result], folder: Path) -> Export:
        files = config_files(results)
        return Export(files, instructions(files, folder))


def _plan_layer(model: Model, layer: Layer, batch_sizes: Sequence[int]) -> LayerPlan:
    def covered(kernel: str, fields: Problem) -> LayerPlan:
        return LayerPlan(layer.name, layer.count, kernel, [{"m": m, **fields} for m in batch_sizes])

    def skipped(reason: str) -> LayerPlan:
        return LayerPlan(layer.name, layer.count, skipped=reason)

    if isinstance(layer, Experts) and layer.quantisation != layer.down_quantisation:
        return skipped("its two products are quantised differently")
    if not isinstance(layer, Linear | Experts) or (isinstance(layer, Linear) and not layer.quantisation):
        return skipped("vLLM reads no config file for it")
    if layer.quantisation and layer.quantisation.format != "fp8_block":
        return skipped(f"no adapter covers {layer.quantisation}")
    if isinstance(layer, Linear):
        return covered(BlockFp8Matmul.name, {"n": layer.n, "k": layer.k})
    if layer.experts != layer.all_experts:
        return skipped("the adapter does not cover expert parallelism")
    if not layer.is_gated:
        return skipped("the adapter does not cover experts without a gate")
    # vLLM serves a float32 checkpoint in 16 bits.
    number_format = "fp8_block" if layer.quantisation else "float16" if model.dtype == "float16" else "bfloat16"
    shape = {"n": layer.intermediate, "k": layer.hidden, "experts": layer.experts, "top_k": layer.top_k}
    fields: Problem = {**shape, "format": number_format}
    if (block := MoeProblem.model_validate({"m": 1, **fields}).scale_block) and layer.intermediate % block:
        return skipped(f"{layer.intermediate} columns are no whole number of FP8 blocks; try a smaller --tp")
    return covered(FusedMoe.name, fields)
