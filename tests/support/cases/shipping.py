"""Winners leave the database: in an exported module, under `WARPTUNE_AUTOTUNE=never`, and through `launch`."""

import importlib.util
import itertools
import os
import sys
from pathlib import Path

import pytest
import torch

PROGRAM = '''
import torch, triton, triton.language as tl

STEP = tl.constexpr(1)
tried, timed = [], []

@triton.jit
def stepped(value):
    return value + STEP

@triton.jit
def count(x, n, mode: tl.constexpr, BLOCK: tl.constexpr):
    """Counts up."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, stepped(tl.load(x + at, at < n)), at < n)

def caller(autotune, most=64):
    def do_bench(call, quantiles):
        call()
        timed.append(tried[-1])
        return [1e5 * (1 + abs(tried[-1][0] * 4 - tried[-1][1]))] * 3  # A quarter of n wins.

    def prune(configs, arguments, **options):
        return [config for config in configs if config.kwargs["BLOCK"] <= most]

    configs = [triton.Config({"BLOCK": block}) for block in (8, 16, 32, 64)]
    tuned = autotune(configs, ["n", "mode"], {"early_config_prune": prune}, ["x"], do_bench=do_bench)(count)

    def call(n, mode, dtype=torch.float32):
        def grid(meta):
            tried.append((meta["BLOCK"], n))
            return (triton.cdiv(n, meta["BLOCK"]),)

        timed.clear()
        x = torch.ones(n, dtype=dtype, device="cpu" if triton.knobs.runtime.interpret else "cuda")
        tuned[grid](x, n, mode=mode)
        assert x.unique().tolist() == [STEP.value]  # It was reset, and then launched once.
        return tuned.best_config.kwargs["BLOCK"], bool(timed)

    return call
'''
AWKWARD = "\"\"\"'''\\\n); raise SystemExit # é \u2028"
KERNEL = """
import pydantic, torch
from warptune.kernels import Kernel

class Scale(Kernel):
    name = "scale"

    class Problem(pydantic.BaseModel):
        n: pydantic.PositiveInt

    def space(self, problem, device): return {"block": [16, 32]}
    def inputs(self, problem, device): return (torch.randn(problem.n, device=device),)
    def output(self, problem, device): return torch.empty(problem.n, device=device)
    def reference(self, problem, x): return 2 * x.double()
    def prepare(self, problem, config, x): return (2 * x,)

    def launch(self, problem, config, out, doubled):
        out.copy_(doubled).block = config["block"]
"""
_folders = itertools.count()


def load(folder, name, source):
    (file := Path(folder, str(next(_folders)), f"{name}.py")).parent.mkdir()
    file.write_text(source)
    spec = importlib.util.spec_from_file_location(name, file)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def tune(folder):
    from warptune.runtime import autotune

    call = load(folder, "program", PROGRAM).caller(autotune)
    assert [call(n, AWKWARD) for n in (64, 256)] == [(16, True), (64, True)]


def takes_the_nearest_winner(folder, exported):
    if exported:
        autotune = load(folder, "tuned_configs", exported).autotune
    else:
        from warptune.runtime import autotune

    def caller(source=PROGRAM, **options):
        return load(folder, "program", source).caller(autotune, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WARPTUNE_AUTOTUNE", "never")
        call, unknown = caller(), (32, True) if exported else (8, False)
        assert [call(n, AWKWARD) for n in (64, 256, 2, 127, 129)] == [(b, False) for b in (16, 64, 16, 16, 64)]
        assert caller(most=32)(256, AWKWARD) == (16, False)
        assert call(128, "other") == call(128, AWKWARD, torch.float16) == unknown
        assert caller(PROGRAM.replace("Counts up.", "").replace("+ STEP", "+ (STEP)  # !"))(64, AWKWARD) == (16, False)
        for old, new in [("constexpr(1)", "constexpr(2)"), ("value + STEP", "value + 1 * STEP"), ("at < n", "n > at")]:
            assert caller(PROGRAM.replace(old, new))(128, AWKWARD) == unknown
        if exported:
            _under_warptune_run(folder, caller)
            winners = sys.modules["tuned_configs"].WINNERS
            for key in list(winners):
                winners[key[0], "another gpu", key[2]] = winners.pop(key)
            assert caller()(128, AWKWARD) == unknown
        else:
            patch.setenv("WARPTUNE_AUTOTUNE", "nevr")
            with pytest.raises(Exception, match="must be `never` or unset"):
                call(3, AWKWARD)


def _under_warptune_run(folder, caller):
    from triton.runtime.autotuner import Autotuner

    from warptune.runtime.autotuning.decorator import run

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Autotuner, "run", run)
        patch.setenv("WARPTUNE_DB", f"sqlite:///{folder}/empty.db")
        assert caller()(256, AWKWARD) == (64, False)
        patch.delenv("WARPTUNE_AUTOTUNE")
        assert caller()(128, AWKWARD) == (32, True)


def launches_with_the_tuned_config(folder):
    from warptune.errors import InvalidInput
    from warptune.runtime import launch, load_snapshot, save_snapshot, warmup
    from warptune.runtime.lookup.resolver import configs, registry

    x = torch.arange(8.0, device="cpu" if os.environ["TRITON_INTERPRET"] == "1" else "cuda")

    def block(kernel, n=8, **options):
        out = launch(kernel, {"n": n}, torch.empty_like(x[:n]), x[:n], **options)
        assert torch.equal(out, 2 * x[:n])
        return out.block

    scale = load(folder, "scale", KERNEL).Scale
    assert [block(scale), block(scale, 7), block(scale, config={"block": 16})] == [32, 32, 16]
    assert [answer.match for answer in configs().answers()] == ["exact", "nearest"]
    graphs = []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph.code) or graph)
    def around(x):
        return launch(scale, {"n": 8}, torch.empty_like(x), x.sin()).cos()

    assert torch.equal(around(x), (2 * x.sin()).cos())
    assert [("sin" in code, "cos" in code) for code in graphs] == [(True, False), (False, True)]
    save_snapshot(Path(folder, "pins.json"))
    assert block(load(folder, "scale", KERNEL.replace("[16, 32]", "[4]")).Scale) == 4
    for kernel, problem, why in [
        (scale(), {"n": 8}, "must be a subclass"),
        (scale, {"m": 8}, "field"),
        (type("Impostor", (scale,), {"name": "matmul"}), {"n": 8}, "is taken by Matmul"),
    ]:
        with pytest.raises(InvalidInput, match=why):
            launch(kernel, problem, x, x)

    registry.cache_clear()
    load_snapshot(Path(folder, "pins.json"))
    assert warmup() == []
    assert block(scale) == 32
