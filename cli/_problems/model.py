"""`tune --model`: the problems of a Hugging Face model, and the report of which layers they cover."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from warptune._arguments import combine
from warptune._format import count, format_value
from warptune.cli._engines import load_engine
from warptune.cli._output import Cell, Output, plain
from warptune.cli._problems.typed import settle
from warptune.errors import InvalidInput
from warptune.records import Problem, Scalar

if TYPE_CHECKING:
    from warptune.kernels.models.layers import Model
    from warptune.kernels.models.workload import LayerPlan

# An engine's kernels are tuned for many batch sizes, each of which starts from its neighbour's trials.
ENGINE_SECONDS = 5.0


class ModelPlan(NamedTuple):
    model: "Model"
    entries: "list[LayerPlan]"

    @property
    def problems(self) -> dict[str, list[Problem]]:
        """Each kernel's, without repeats."""
        by_kernel: dict[str, list[Problem]] = {}
        for entry in self.entries:
            if entry.kernel:
                known = by_kernel.setdefault(entry.kernel, [])
                known += [problem for problem in entry.problems if problem not in known]
        return by_kernel

    def narrowed(self, kernel: str, choices: dict[str, list[Scalar]]) -> "ModelPlan":
        """To this kernel's layers, with `choices` overriding their fields."""
        if kernel not in self.problems:
            used = ", ".join(self.problems) or "no kernel"
            raise InvalidInput(f"this model has no layer for {kernel}; it uses {used}", "kernel")
        kept = [entry for entry in self.entries if entry.kernel == kernel]
        entries = [replace(entry, problems=[each for _, each in combine(entry.problems, choices)]) for entry in kept]
        return ModelPlan(self.model, entries)

    def document(self) -> dict[str, object]:
        model, split = self.model, self.model.parallelism
        return {"model_type": model.model_type, "tp": split.tp, "ep": split.ep, "layers": self.entries}

    def show(self, out: Output) -> None:
        model, split = self.model, self.model.parallelism
        out.line(plain(f"{model.model_type} in {model.dtype}, with tp={split.tp} ep={split.ep}", "bold"))
        out.line()
        out.table(["layer", ">count", "", "kernel", "problems"], map(_row, self.entries))
        out.line()
        covered, problems = sum(not entry.skipped for entry in self.entries), sum(map(len, self.problems.values()))
        out.line(f"{covered} of {count(len(self.entries), 'layer')} covered, by {count(problems, 'problem')}.")


def plan_model(
    source: str | Path,
    tp: int | None,
    ep: int | None,
    tokens: str | None,
    context: int | None,
    engine: str | None,
    dtype: str | None = None,
) -> ModelPlan:
    from warptune.tuner.process.platform import require_triton

    counts = _parse_tokens(tokens)
    require_triton()
    from warptune.kernels.models.architectures import read_model
    from warptune.kernels.models.workload import Workload, problems_of

    model, usual = read_model(source, tp or 1, ep or 1, dtype), Workload()
    if engine is not None:
        return ModelPlan(model, load_engine(engine).plan(model, counts))
    from warptune.cli._problems.accelerated import accelerated_plans

    entries = problems_of(model, workload := Workload(counts or usual.tokens, context or usual.context))
    return ModelPlan(model, entries + accelerated_plans(model, workload, entries))


def _parse_tokens(text: str | None) -> tuple[int, ...]:
    words = [] if text is None else [word.strip() for word in settle("--tokens", text).removesuffix(",").split(",")]
    if not all(word.isdecimal() and len(word) < 10 and int(word) for word in words):
        raise InvalidInput(f"--tokens wants counts above 0, such as 1,16,2048, not {str(text)[:80]!r}", "tokens")
    return tuple(sorted({int(word) for word in words}))


def _row(entry: "LayerPlan") -> list[Cell]:
    verdict = plain("skipped", "yellow") if entry.skipped else plain("covered", "green")
    return [entry.layer, f"{entry.count:,}", verdict, entry.kernel or "", entry.skipped or _as_sweep(entry.problems)]


def _as_sweep(problems: Sequence[Problem]) -> str:
    """`m=1,16 n=4096`"""
    values: dict[str, dict[str, None]] = {}
    for problem in problems:
        for name, value in problem.items():
            values.setdefault(name, {})[format_value(value)] = None
    return " ".join(f"{name}={','.join(seen)}" for name, seen in values.items())
