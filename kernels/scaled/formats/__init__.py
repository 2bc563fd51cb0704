"""The number formats. A problem's `format` names a pair: one for the activations and one for the weights."""

from typing import NamedTuple

from warptune.errors import InvalidInput, unknown_name
from warptune.kernels.core.dtypes import canonical_dtype
from warptune.kernels.scaled.formats.elements import BFLOAT16, FLOAT16
from warptune.kernels.scaled.formats.fp8 import Fp8Block1x128, Fp8Block128x128, Fp8Row
from warptune.kernels.scaled.formats.microscaled import Mxfp4, Mxfp8, Nvfp4
from warptune.kernels.scaled.formats.operand import OperandFormat
from warptune.kernels.scaled.formats.packed import Int4, Mxfp4Weights, PackedWeights


class Bfloat16(OperandFormat):
    element = BFLOAT16


class Float16(OperandFormat):
    element = FLOAT16


class Format(NamedTuple):
    name: str
    activations: type[OperandFormat]
    weights: type[OperandFormat]

    @property
    def can_swizzle(self) -> bool:
        return self.activations.is_microscaled or self.weights.is_microscaled

    @property
    def is_weight_only(self) -> bool:
        """The activations may then be in either 16-bit type."""
        return issubclass(self.weights, PackedWeights)


FORMATS = {
    each.name: each
    for each in (
        Format("bfloat16", Bfloat16, Bfloat16),
        Format("float16", Float16, Float16),
        Format("fp8_block", Fp8Block1x128, Fp8Block128x128),
        Format("fp8_row", Fp8Row, Fp8Row),
        Format("mxfp8", Mxfp8, Mxfp8),
        Format("mxfp4", Mxfp4, Mxfp4),
        Format("nvfp4", Nvfp4, Nvfp4),
        Format("int4", Bfloat16, Int4),
        Format("mxfp4_weights", Bfloat16, Mxfp4Weights),
    )
}
SCALED_FORMATS = [name for name, each in FORMATS.items() if each.activations.scale]
WEIGHT_ONLY_FORMATS = [name for name, each in FORMATS.items() if each.is_weight_only]


def format_named(name: str) -> Format:
    if (known := str(canonical_dtype(name))) not in FORMATS:
        raise InvalidInput(unknown_name("format", str(name), FORMATS), "format")
    return FORMATS[known]
