"""What the scaled matmul's GPU tests run in processes of their own."""

import torch
from support.cases.scaled import dense, grouped
from support.kernels.scaled import UNTOUCHED, routed_inputs

from warptune.kernels.core.coverage import covering_configs
from warptune.kernels.core.launching import gpu_device
from warptune.kernels.scaled.formats.elements import bits_of
from warptune.tuner.measure.verify import Expectation

REPLAYED = [grouped(name, k=512) for name in ("bfloat16", "fp8_block", "mxfp4", "int4")]


def replayed_configs(case, device):
    """Each implementation, whole and split: split-K keeps counters from one launch to the next."""
    space = case.space(device)
    whole = covering_configs(space, every_value=False)
    splitting = [config["implementation"] for config in whole if "split_k" in config]
    return whole + [space.complete({"implementation": name, "split_k": 2}) for name in splitting]


def vendors_errors():
    """For problems that PyTorch takes on Hopper, each baseline's error as a share of the result."""
    sizes, device, errors = {"m": 128, "n": 256, "k": 512}, gpu_device(0), {}
    cases = [dense(name, **sizes) for name in ("fp8_block", "fp8_row")] + [dense("fp8_block", **sizes | {"k": 640})]
    for case in cases + [dense(name, experts=4, **sizes) for name in ("bfloat16", "fp8_row")]:
        space = case.space(device)
        inputs = space.kernel.inputs(space.problem, torch.device("cuda"))
        wanted = space.kernel.reference(space.problem, *inputs)
        for name, call in space.kernel.baselines(space.problem, *inputs).items():
            errors[name, str(case.fields)] = float((call() - wanted).norm() / wanted.norm())
    return errors


def replay_with_new_offsets():
    """What was wrong with each replay, or None."""
    device, place, mismatches = gpu_device(0), torch.device("cuda"), {}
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
                mismatches[f"{problem.format} {config} {rows}"] = expected.mismatch(out)
    return mismatches
