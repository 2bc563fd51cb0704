"""Which block-FP8 checkpoints vLLM refuses to load, as tensor parallelism would cut through their scales' blocks."""

from warptune.errors import InvalidInput
from warptune.kernels.engines.vllm.operands import SCALE_BLOCK
from warptune.kernels.models.layers import Experts, Linear, Model


def check_loadable(model: Model) -> None:
    """One such layer keeps the server from starting, so tuning the others would be of no use."""
    tp = model.parallelism.tp
    for layer in model.layers:
        if isinstance(layer, Linear | Experts) and layer.quantisation and layer.quantisation.format == "fp8_block":
            method = layer.quantisation.method
            if cut := [size for size in _checked_sizes(layer, method, tp) if size % SCALE_BLOCK]:
                raise InvalidInput(
                    f"vLLM refuses to load this {method} checkpoint with --tp {tp}: {layer.name} has a share of "
                    f"{cut[0]}, which is no whole number of blocks of {SCALE_BLOCK}."
                    + " Try a smaller --tp."
                    * (tp > 1),
                    "model",
                )


def _checked_sizes(layer: Linear | Experts, method: str, tp: int) -> tuple[int, ...]:
    """Those that vLLM wants in whole blocks. With the other methods it refines or pads the experts' blocks."""
    is_strict = method == "compressed-tensors"
    if isinstance(layer, Experts):
        return (layer.intermediate,) if is_strict else ()
    if method == "modelopt":
        return (layer.k,)
    sharded = layer.sharded if tp > 1 else None
    if layer.parts:
        return () if not is_strict else layer.parts if sharded else layer.parts[:-1]
    return {"n": (layer.n,), "k": (layer.k,), None: ()}[sharded]
