"""What the scaled matmul's GPU tests run in processes of their own."""

import torch
from support.scaled_cases import grouped, registry
from support.scaled_kernels import UNTOUCHED, routed_inputs

from warptune.kernels.coverage import covering_configs
from warptune.kernels.launching import gpu_device
from warptune.kernels.scaled.decoding import bits_of
from warptune.tuner.building import Builder
from warptune.tuner.expectation import Expectation

REPLAYED = [grouped(name, k=512) for name in ("bfloat16", "fp8_block", "mxfp4")]


def replayed_configs(case, device):
    """Each implementation, whole and split: split-K keeps counters from one launch to the next."""
    space = case.space(device)
    whole = covering_configs(space, every_value=False)
    splitting = [config["implementation"] for config in whole if "split_k" in config]
    return whole + [space.complete({"implementation": name, "split_k": 2}) for name in splitting]


def build(device, case, config):
    Builder(registry(), device).build(case.kernel, case.fields, config)


def replay_with_new_offsets():
    """Returns how many replays were verified."""
    device, place, replays = gpu_device(0), torch.device("cuda"), 0
    for case in REPLAYED:
        space = case.space(device)
        kernel, problem = space.kernel, space.problem
        inputs, out = kernel.inputs(problem, place), kernel.output(problem, place)
        for config in replayed_configs(case, device):
            kernel.launch(problem, config, out, *inputs)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                kernel.launch(problem, config, out, *inputs)
            for rows in [0, 0, 0, 140], [0, 0, 0, 0], [35, 35, 35, 35], [1, 130, 0, 2]:
                for captured, new in zip(inputs, routed_inputs(problem, rows, place)[1:], strict=True):
                    if captured is not None:
                        bits_of(captured).copy_(bits_of(new))
                out.fill_(UNTOUCHED)
                graph.replay()
                expected = Expectation("the output", out, kernel.reference(problem, *inputs), kernel.tolerance(problem))
                assert (mismatch := expected.mismatch(out)) is None, (problem.format, config, rows, mismatch)
                replays += 1
    return replays
