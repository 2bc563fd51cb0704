"""`tune --model`: the problems of a Hugging Face model, and the report of which layers they cover."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from warptune._arguments import combine
from warptune._format import count, format_value
from warptune.cli._engines import load_engine
from warptune.cli._output import Cell, Output, plain
from warptune.errors import InvalidInput
from warptune.records import Problem, Scalar

if TYPE_CHECKING:
    from warptune.kernels.models import LayerPlan, Model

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


class ModelOptions(NamedTuple):
    path: Path
    tp: int | None
    ep: int | None
    tokens: str | None
    context: int | None
    engine: str | None = None

    def plan(self, kernel: str | None, choices: dict[str, list[Scalar]]) -> ModelPlan:
        """With `kernel`, only its layers, and `choices` override their fields."""
        from warptune.tuner.process.platform import require_triton

        tokens = _parse_tokens(self.tokens)
        require_triton()
        from warptune.kernels.models import Workload, problems_of, read_model

        usual = Workload()
        workload = Workload(tokens or usual.tokens, self.context or usual.context)
        model = read_model(self.path, self.tp or 1, self.ep or 1)
        entries = (
            load_engine(self.engine).plan(model, tokens) if self.engine is not None else problems_of(model, workload)
        )
        return ModelPlan(model, _narrowed(entries, kernel, choices) if kernel else entries)


def _narrowed(entries: "list[LayerPlan]", kernel: str, choices: dict[str, list[Scalar]]) -> "list[LayerPlan]":
    if kernel not in (used := list(dict.fromkeys(entry.kernel for entry in entries if entry.kernel))):
        raise InvalidInput(f"this model has no layer for {kernel}; it uses {', '.join(used) or 'no kernel'}", "kernel")
    return [
        replace(entry, problems=[problem for _, problem in combine(entry.problems, choices)])
        for entry in entries
        if entry.kernel == kernel
    ]


def _parse_tokens(text: str | None) -> tuple[int, ...]:
    words = [] if text is None else [word.strip() for word in text.split(",")]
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
