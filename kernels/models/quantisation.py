"""How one layer's numbers are stored, and which of our formats that is."""

from dataclasses import dataclass

from warptune.kernels.scaled.formats import FORMATS

_FP8_BLOCK = (FORMATS["fp8_block"].weights.block_rows, FORMATS["fp8_block"].weights.block_k)


@dataclass(frozen=True)
class Quantisation:
    # The config's `quant_method`.
    method: str
    # fp8, mxfp8, mxfp4, nvfp4, int8, int4 and so on.
    weights: str
    # Likewise, or None if they stay in the model's dtype.
    activations: str | None = None
    # The rows and columns of the weights that share a scale. None for a whole row or tensor.
    block: tuple[int, int] | None = None

    @property
    def format(self) -> str | None:
        """The `format` of our problems, or None if none fits. One scale for a tensor is the same for each row."""
        if self.activations != self.weights:
            return None
        if self.weights == "fp8":
            return {None: "fp8_row", _FP8_BLOCK: "fp8_block"}.get(self.block)
        return self.weights if self.weights in ("mxfp8", "mxfp4", "nvfp4") else None

    def __str__(self) -> str:
        blocks = " in blocks of {}×{}".format(*self.block) if self.block else ""
        return f"{self.weights} weights{blocks} with {self.activations or 'unquantised'} activations ({self.method})"
