"""The fixture of attention's GPU tests, forward and backward."""

from collections import Counter
from contextlib import closing

from support.cases import attention_gpu as on_gpu
from support.services.gpu_child import GpuChild, build_all

LOAD_S, RUN_S = 60, 10
MOST_LOSSES = 3  # of the child. An implementation that always hangs would otherwise take minutes


def checking(request, configs_of):
    """Calls a function with each config of a case, in the child. It reports every config that fails."""
    tests = [item for item in request.session.items if item.module is request.module]
    losses = Counter()

    def check(case, function=on_gpu.trial, allowed_s=RUN_S):
        results, failures, loaded = [], [], False
        for config in configs_of(case, device):
            if losses[config["implementation"]] >= MOST_LOSSES:
                failures.append(f"not run, after {MOST_LOSSES} hangs or faults of its implementation\n{config}")
                continue
            if not loaded:
                child.call(LOAD_S, on_gpu.load, case)
            loaded, before = True, child.losses
            try:
                results.append((config, child.call(allowed_s, function, case, config)))
            except Exception as error:
                failures.append(f"{error!r}\n{config}")
                print(failures[-1], flush=True)
                loaded = False
                losses[config["implementation"]] += child.losses - before
        assert not failures, "\n".join(failures)
        return results

    with closing(GpuChild()) as child:
        device = child.call(LOAD_S, on_gpu.device)
        cases = [test.callspec.params["case"] for test in tests]
        build_all(device, [(case, config) for case in cases for config in configs_of(case, device)])
        yield check
