"""The formats of `export`: results as JSON Lines or CSV, and trials as recorded search spaces."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from warptune._format import format_fields, format_value
from warptune.records import Problem, Result, Scalar, Trial, WrongConfig

# On each line of JSON Lines, so that files can be cut and joined.
FORMAT_KEY, FORMAT_VERSION = "warptune_export", 1
WRONG_CONFIG_VERSION = 2  # Of a line that holds a wrong config, which the first release cannot read.


def wrong_configs_as_jsonl(wrong: Iterable[WrongConfig]) -> str:
    start = f'{{"{FORMAT_KEY}":{WRONG_CONFIG_VERSION},"wrong_config":'
    return "".join(f"{start}{found.model_dump_json()}}}\n" for found in wrong)


def results_as_jsonl(results: Iterable[Result]) -> str:
    start = f'{{"{FORMAT_KEY}":{FORMAT_VERSION},'
    return "".join(f"{start}{result.model_dump_json()[1:]}\n" for result in results)


def results_as_csv(results: Sequence[Result]) -> str:
    groups: list[list[Mapping[str, Scalar]]] = [
        [{"kernel": r.kernel, "device": r.device} for r in results],
        [_prefixed("problem", r.problem) for r in results],
        [
            {"time_us": r.time_us, "tflops": r.tflops, "gb_per_s": r.gigabytes_per_s, "ratio": r.speedup}
            for r in results
        ],
        [_prefixed("baseline_us", r.baselines) for r in results],
        [_prefixed("config", r.config) for r in results],
        [{"source": r.source, **r.provenance.model_dump(mode="json", include=_PROVENANCE)} for r in results],
        [{"superseded": r.superseded} for r in results],
    ]
    return _csv(groups) if results else ""


_PROVENANCE = {"triton", "torch", "driver", "fingerprint", "measured_at"}


@dataclass
class RecordedSpace:
    """The trials of one problem on one device, one for each config."""

    kernel: str
    device: str
    problem: Problem
    trials: dict[str, Trial] = field(default_factory=dict)

    @property
    def file_name(self) -> str:
        sizes = "x".join(str(value) for value in self.problem.values() if type(value) is int)
        return _path_part(f"{self.kernel}_{sizes}".removesuffix("_")) + ".csv.gz"

    def as_csv(self) -> str:
        trials = self.trials.values()
        configs = [{name: int(v) if isinstance(v, bool) else v for name, v in t.config.items()} for t in trials]
        outcomes: list[Mapping[str, Scalar]] = [
            {"status": t.status, "compile_s": t.compile_s or 0.0, "time_us": t.time_us} for t in trials
        ]
        return _csv([configs, outcomes])


def space_paths(spaces: Sequence[RecordedSpace]) -> list[Path]:
    """A file's name tells only the sizes, so spaces with the same sizes go into folders that tell the rest."""
    same_name = Counter(space.file_name for space in spaces)
    taken: Counter[str] = Counter()
    paths = []
    for space in spaces:
        rest = format_fields({name: value for name, value in space.problem.items() if type(value) is not int})
        folder = _path_part(f"{space.device} {rest}".strip()) if same_name[space.file_name] > 1 else ""
        taken[key := f"{folder}/{space.file_name}".casefold()] += 1
        paths.append(Path(folder if taken[key] == 1 else f"{folder}_{taken[key]}", space.file_name))
    return paths


def _path_part(text: str) -> str:
    return re.sub(r"[^\w=.-]+|^\.", "_", text, flags=re.ASCII)[:200]


def _prefixed(prefix: str, fields: Mapping[str, Scalar]) -> dict[str, Scalar]:
    return {f"{prefix}.{name}": value for name, value in fields.items()}


def _csv(groups: Sequence[Sequence[Mapping[str, Scalar]]]) -> str:
    """Each group holds a part of every row, and its columns stay together."""
    columns = [list(dict.fromkeys(name for part in group for name in part)) for group in groups]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_cell(name) for names in columns for name in names)
    for parts in zip(*groups, strict=True):
        writer.writerow(_cell(part.get(name)) for part, names in zip(parts, columns, strict=True) for name in names)
    return text.getvalue()


def _cell(value: Scalar) -> str:
    """A spreadsheet would run text that starts like a formula, also after a `;` or a tab, where some split cells."""
    if isinstance(value, str):
        return re.sub(r"(^|[;\t\n])(?=[\s\"]*[-=+@])", r"\1'", value.replace("\r", "\n"))
    return "" if value is None else format_value(value)
