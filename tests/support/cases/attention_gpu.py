"""What attention's GPU tests run in processes of their own."""

import functools

import torch
from support.cases.attention import case, decode, registry

from warptune.kernels.attention import baselines, reference
from warptune.kernels.attention.inputs import random_tensors
from warptune.kernels.common import split_k
from warptune.kernels.core.launching import gpu_device
from warptune.tuner.measure.runner import Runner
from warptune.tuner.measure.verify import Expectation

MEASURED = {
    "causal": case(heads=8, kv_heads=2, q_len=1024, kv_len=1024, head_dim=128, causal=True),
    "full float16": case(heads=8, q_len=512, kv_len=2048, dtype="float16"),
    "a chunk of a longer sequence": case(heads=8, q_len=256, kv_len=1024, head_dim=128, causal=True),
    "decode": decode(batch=16, heads=32, kv_heads=4, kv_len=2048, head_dim=128),
}
LOGIT_DEVIATIONS = 1, 3, 30, 300
REPLAYED = {
    "decode": decode(batch=4, heads=8, kv_heads=2, kv_len=2000, head_dim=128, lengths=True),
    "prefill": case(batch=4, heads=2, q_len=200, kv_len=700, causal=True, lengths=True),
}


def device():
    return gpu_device(0)


@functools.cache
def _runner():
    return Runner(registry(), device(), 0)


def load(each):
    split_k._counters_of_stream.cache_clear()  # a config that failed may have left them raised
    _runner().load(each.kernel, each.fields, seed=0)


def trial(each, config):
    """The tuner's own check of the loaded case, after a first launch and again after a second."""
    _runner().trial(config, best_us=0.0)


def errors_against_flash(each, config):
    """For each deviation, our largest and root-mean-square errors against float64, over flash's."""
    space, place, ratios = each.space(gpu_device(0)), torch.device("cuda"), {}
    kernel, problem = space.kernel, space.problem
    torch.manual_seed(0)
    drawn = random_tensors(problem, place)
    for deviation in LOGIT_DEVIATIONS:
        tensors = drawn._replace(q=drawn.q * (deviation / float(drawn.q.std())))
        exact, _ = reference.attention(problem, tensors, torch.float64)
        of_flash = errors(baselines.baselines(problem, tensors)["sdpa flash"](), exact)
        assert float(of_flash[0]) < 2**-4, "flash computes something else"
        out = kernel.output(problem, place)
        kernel.launch(problem, config, out, *tensors[2:])
        ratios[deviation] = (errors(out, exact) / of_flash).tolist()
    return ratios


def errors(out, exact):
    error = out.double() - exact
    return torch.stack([error.abs().max(), error.square().mean().sqrt()])


def replay_with_new_lengths(each, config):
    """Each replay is repeated, and must give the same bits."""
    space, place = each.space(gpu_device(0)), torch.device("cuda")
    kernel, problem = space.kernel, space.problem
    tensors, out = random_tensors(problem, place), kernel.output(problem, place)
    for values in tensors.q, tensors.k, tensors.v:
        values.normal_()
    kernel.launch(problem, config, out, *tensors[2:])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel.launch(problem, config, out, *tensors[2:])
    for keys in [0, 0, 0, 0], [1, 700, 0, 129], [700, 64, 333, 5]:
        tensors.kv_lengths.copy_(torch.tensor(keys))
        tensors.q_lengths.copy_(tensors.q_lengths.roll(1))
        expected = Expectation("out", out, kernel.reference(problem, *tensors[2:]), kernel.tolerance(problem))
        results = []
        for _ in range(8):
            expected.poison(out)
            graph.replay()
            results.append(out.clone())
        assert (mismatch := expected.mismatch(out)) is None, (keys, mismatch)
        assert all(torch.equal(result, out) for result in results), keys
