"""Writes `samples.pt`: small layers packed by each project's own code, and the weights that it reads back from them.

It needs autoawq 0.2.9, auto-gptq 0.7.1 and compressed-tensors 0.21.0. The first two no longer import whole beside
today's transformers, so their files are run alone.
"""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

import torch
from compressed_tensors.compressors.mxfp4.base import MXFP4PackedCompressor
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams

N, K, GROUP = 32, 96, 32


def bare(*packages):
    """Each is then imported without its `__init__`."""
    for name in packages:
        folders = importlib.util.find_spec(name).submodule_search_locations
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__, sys.modules[name].__spec__ = folders, importlib.machinery.ModuleSpec(name, None)


def layer(symmetric=False):
    """A `Linear`, and the scales and zero points of its groups as [n, groups]."""
    linear = torch.nn.Linear(K, N, bias=False, dtype=torch.float16)
    scales = torch.rand(N, K // GROUP).add(0.5).div(64).half()
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(1, 16, scales.shape)
    levels = torch.randint(16, (N, K)) - zeros.repeat_interleave(GROUP, 1)
    linear.weight.data = levels * scales.repeat_interleave(GROUP, 1)
    return linear, scales, zeros


def awq():
    bare("awq", "awq.utils", "awq.modules", "awq.modules.linear")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    linear, scales, zeros = layer()
    state = WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T).state_dict()
    return dict(state), dequantize_gemm(state["qweight"], state["qzeros"], state["scales"], 4, GROUP)


def gptq(symmetric):
    bare("auto_gptq", "auto_gptq.nn_modules", "auto_gptq.nn_modules.qlinear")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda_old import QuantLinear

    linear, scales, zeros = layer(symmetric)
    packed = QuantLinear(4, GROUP, K, N, bias=False)
    packed.pack(linear, scales.float(), zeros.float(), None)
    return dict(packed.state_dict()), packed(torch.eye(K, dtype=torch.float16))


def compressed(compressor, k=K, n=N, **options):
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(num_bits=4, **options))
    weight = torch.randn(n, k).bfloat16()
    groups = weight.unflatten(1, (-1, options.get("group_size", k)))
    scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
    state = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}, scheme)
    return state, compressor.decompress(state, scheme)["weight"].T


if __name__ == "__main__":
    torch.manual_seed(0)
    integers, floats = PackedQuantizationCompressor, MXFP4PackedCompressor
    samples = {
        "awq": awq(),
        "gptq": gptq(False),
        "gptq symmetric": gptq(True),
        "compressed_tensors": compressed(integers, k=128, n=12, strategy="group", group_size=64),
        "compressed_tensors asymmetric": compressed(integers, n=12, strategy="group", group_size=32, symmetric=False),
        "compressed_tensors by channel": compressed(integers, k=140, n=12, strategy="channel", symmetric=False),
        "compressed_tensors mxfp4": compressed(
            floats, n=12, strategy="group", group_size=32, type="float", scale_dtype=torch.uint8
        ),
    }
    torch.save(samples, Path(__file__).with_name("samples.pt"))
