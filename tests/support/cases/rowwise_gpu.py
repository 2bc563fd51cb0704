"""Checks of `quantise` and `rms_norm` that need a GPU: its own arithmetic, replays, graphs and large sizes."""

import torch
from support.cases.ops import compiled, random
from support.cases.ops_gpu import launcher_calls, same
from support.cases.rowwise import BF16, FORMATS, FP16, FP32, as_in_pytorch, inputs_of_layer, layer, same_bits
from triton import knobs

from warptune import kernels
from warptune.kernels.core.launching import gpu_device
from warptune.kernels.core.problems import parse_problem, suite
from warptune.kernels.core.space import Space
from warptune.kernels.scaled.formats.elements import bits_of
from warptune.kernels.scaled.quantising import quantise_in_pytorch
from warptune.runtime import quantise, rms_norm, warmup
from warptune.runtime.lookup.resolver import registry
from warptune.tuner.measure.verify import Verifier


def every_quotient_of_two_halves_is_rounded_as_in_pytorch(device):
    """Each row has all the values below its largest. Those take every mantissa, also in subnormal and huge binades."""
    for dtype, mantissa_bits, binades in (BF16, 7, [0, 1, 9, 10, 75, 76, 127, 254]), (FP16, 10, [0, 30]):
        largest = torch.cat([torch.arange(binade << mantissa_bits, binade + 1 << mantissa_bits) for binade in binades])
        patterns = torch.arange(2**15, device=device).minimum(largest.to(device)[:, None])
        values = patterns.to(torch.int16).view(dtype)
        as_in_pytorch(values * (1 - 2 * torch.randint_like(values, 2)), "fp8_row")


def any_bits_are_rounded_as_in_pytorch(device):
    for name in FORMATS:
        for dtype in BF16, FP32:
            as_in_pytorch(random(device, 2056, 4112, dtype=dtype), name)
            patterns = torch.randint(256, (2056, 4112 * dtype.itemsize), dtype=torch.uint8, device=device)
            as_in_pytorch(patterns.view(dtype), name)


def the_tuners_verification_passes(device):
    large = [{"m": 2056, "k": 7168, "fused": "rms_norm", "residual": True}, {"m": 2056, "k": 3000, "fused": "swiglu"}]
    large += [{"m": 1000, "k": 5120, "fused": "rms_norm", "format": "mxfp4", "dtype": "float16", "experts": 40}]
    large += [{"m": 33, "k": 70000, "fused": "rms_norm", "format": "nvfp4", "residual": True}]
    norms = [{"m": 2056, "n": 5120, "residual": True}, {"m": 33, "n": 70000}]
    for name, more in ("quantise", large), ("rms_norm", norms), ("rms_norm_backward", norms[:1]):
        kernel = registry().get(name)
        for fields in suite(kernel, "selftest") + more:
            problem = parse_problem(kernel, fields)
            verifier = Verifier(kernel, problem, gpu_device(0), torch.device(device), seed=0)
            verifier.require_telling_data()
            verifier.verify(verifier.candidate(Space(kernel, problem, gpu_device(0)).default()))


def past_two_to_the_31_elements(device):
    x = torch.empty(2**19 + 8, 4096, dtype=BF16, device=device).normal_()
    found, expected = quantise(x, "fp8_block"), quantise_in_pytorch(x[-16:], "fp8_block")
    same((bits_of(found.data)[-16:], found.scale[-16:]), (bits_of(expected.data), expected.scale))
    expected = torch.nn.functional.rms_norm(x[-16:].float(), (4096,), eps=1e-6)
    torch.testing.assert_close(rms_norm(x)[-16:], expected.to(BF16))


def the_released_function_runs_the_kernel_and_is_replayed(device):
    offsets = torch.tensor([3, 3, 40], dtype=torch.int32, device=device)
    for name, options in [(name, {}) for name in FORMATS] + [("mxfp8", {"offsets": offsets})]:
        launched = []
        for _ in range(3):
            x = random(device, 40, 208)
            found, kernels_run = launcher_calls(lambda x=x, n=name, o=options: kernels.quantise(x, n, **o))
            same_bits(found, quantise_in_pytorch(x, name, **options))
            launched.append(bool(kernels_run))
        assert launched == [True, True, False], name
    same_bits(compiled("cpu", kernels.quantise)(x, "fp8_block"), quantise_in_pytorch(x, "fp8_block"))


def a_cuda_graph_of_a_layer_follows_its_inputs(device):
    x, *_ = inputs = inputs_of_layer(device, 5)
    for _ in range(2):
        layer(*inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = layer(*inputs)
        for deviation in 4, 0.1:
            x.normal_(0, deviation)
            graph.replay()
            same(found, layer(*inputs))


def after_warmup_no_token_count_builds(device):
    tokens, loaded = range(1, 1200), []
    warmup({"quantise": [{"m": tokens, "k": 1536, "fused": "swiglu"}], "rms_norm": [{"m": tokens, "n": 1536}]})
    x = random(device, 1199, 3072, dtype=BF16)
    knobs.runtime.kernel_load_start_hook.add(note := lambda *given: loaded.append(given[2]))
    try:
        for m in 1, 2, 16, 77, 1199:
            quantise(x[:m], "fp8_block", fused="swiglu")
            rms_norm(x[:m, :1536], x[0, :1536])
    finally:
        knobs.runtime.kernel_load_start_hook.remove(note)
    assert loaded == []


CASES = [
    every_quotient_of_two_halves_is_rounded_as_in_pytorch,
    any_bits_are_rounded_as_in_pytorch,
    the_tuners_verification_passes,
    past_two_to_the_31_elements,
    the_released_function_runs_the_kernel_and_is_replayed,
    a_cuda_graph_of_a_layer_follows_its_inputs,
    after_warmup_no_token_count_builds,
]
