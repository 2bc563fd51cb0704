"""The cases that the scaled and grouped matmul pass, in the interpreter and on a GPU alike."""

import functools
from pathlib import Path
from typing import NamedTuple

from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.registry import Registry
from warptune.kernels.core.space import Space
from warptune.kernels.core.targets import nominal_device
from warptune.kernels.scaled.formats import FORMATS, SCALED_FORMATS
from warptune.tuner.selftest import verified
from warptune.tuner.task import Task

SOURCES = [str(Path(__file__).parents[1] / "kernels/scaled.py")]
LARGE_TILE = {"implementation": "portable", "block_m": 128, "block_n": 256, "block_k": 128, "num_warps": 8}


@functools.cache
def registry():
    return Registry(SOURCES)


class Case(NamedTuple):
    """`portable` says how the portable config that suits the case differs from the large tile."""

    fields: dict
    portable: dict

    @property
    def kernel(self):
        name = "grouped" if "experts" in self.fields else "scaled"
        return f"twisted_{name}" if self.fields.keys() & {"twist", "rows"} else f"{name}_matmul"

    def registry(self):
        return registry()

    def space(self, device):
        kernel = self.registry().get(self.kernel)
        return Space(kernel, parse_problem(kernel, self.fields), device)

    def portable_config(self, device):
        return self.space(device).complete(LARGE_TILE | self.portable)

    def check(self, worker, configs):
        trials = list(verified(worker, Task(kernel=self.kernel, problem=self.fields, mode="bench", configs=configs)))
        assert len(trials) == len(configs) > 0
        failures = [f"{trial.status}: {trial.detail}\n{trial.config}" for trial in trials if trial.status != "ok"]
        assert not failures, "\n".join(failures)


def dense(format, portable=None, **fields):
    """Past one tile of scales on each axis. n and k end inside a scale's block, but for nvfp4's k."""
    return Case({"m": 130, "n": 144, "k": 144, "format": format} | fields, portable or {})


def large_space(target, format="fp8_block", **fields):
    return dense(format, **{"m": 4096, "n": 4096, "k": 4096} | fields).space(nominal_device(target))


def grouped(format, rows="129 0 1 10", portable=None, **fields):
    """By default one expert has more than a tile of rows, one has none and one has a single row."""
    sizes = {"experts": len(rows.split()), "m": 140, "rows": rows}
    return dense(format, portable, **sizes | fields)


_NAN_AROUND = {"twist": "with_nan_around_scales"}
_EXTREMES = {"twist": "with_bytes_0_and_255"}
CASES = {
    **{f"dense {name}": dense(name, {"block_n": 128} if name == "fp8_block" else None) for name in SCALED_FORMATS},
    **{f"grouped {name}": grouped(name) for name in FORMATS},
    "int4 in groups of 64, split past the end of k": dense("int4", {"split_k": 3}, group_size=64, bias=True, m=9),
    "int4 with zero points, in float16": dense(
        "int4",
        {"block_k": 256, "block_m": 16, "block_n": 32},
        m=9,
        n=33,
        group_size=32,
        zero_points=True,
        a_dtype="float16",
    ),
    "layout nn with bias": dense("fp8_block", layout="nn", bias=True, out_dtype="float16"),
    "layout nn of mxfp8": dense("mxfp8", layout="nn", out_dtype="float32"),
    "layout nn of experts": grouped("bfloat16", layout="nn"),
    "layout nn of experts, k in whole tiles": grouped("float16", layout="nn", k=128),
    "plain scales": grouped("mxfp4", "0 0 100 40", swizzled=False, **_NAN_AROUND),
    "one of everything": dense("fp8_block", m=1, n=1, k=1),
    "one expert": grouped("fp8_row", "3", m=3, n=1),
    "more experts than a warp has lanes": grouped("mxfp8", "0 " * 31 + "2 0 3", m=5, n=8, k=32),
    "empty experts first and last": grouped("fp8_block", "0 0 140 0"),
    "all experts empty": grouped("bfloat16", "0 0 0 0"),
    "all experts empty, split": grouped("fp8_block", "0 0 0 0", {"split_k": 2}),
    "rows past the last offset": grouped("bfloat16", "3 0 70 0"),
    "rows past the last offset, swizzled and split": grouped("nvfp4", "3 0 70 0", {"split_k": 2}),
    "a tensor scale for each expert": grouped("nvfp4", "3 0 70 0", twist="with_a_tensor_scale_for_each_expert"),
    "odd n and k": dense("fp8_block", m=5, n=129, k=131),
    "k ends inside an nvfp4 block": dense("nvfp4", m=5, n=7, k=138),
    "a K tile wider than the scale block": dense(
        "fp8_block", {"block_k": 256, "block_m": 16, "block_n": 128}, m=9, k=400
    ),
    "a K tile narrower than the scale block": dense("fp8_block", {"block_k": 32, "block_n": 128}, m=9),
    "a K tile of one scale": dense("mxfp4", {"block_k": 32}, m=9, n=16, k=160),
    "scale bytes 0 and 255 of mxfp8": dense("mxfp8", **_EXTREMES),
    "scale bytes 0 and 255 of mxfp4": grouped("mxfp4", "0 0 100 40", **_EXTREMES),
    "scale bytes 0 and 255 of nvfp4": dense("nvfp4", **_EXTREMES),
    "garbage around block scales": grouped("fp8_block", "0 0 100 40", **_NAN_AROUND),
    "garbage around row scales": dense("fp8_row", **_NAN_AROUND),
    "garbage in the padding of swizzled scales": grouped("mxfp8", **_NAN_AROUND),
}
