"""`export --format python`: the standalone `autotune`, with the winners in it."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from warptune._format import count
from warptune.cli._output import tell
from warptune.errors import WarptuneError
from warptune.records import Result, autotuned_source, device_key

FILE_NAME = "tuned_configs.py"
_HEADER = "# Written by `warptune export --format python`. Export it again to change it.\n"


def results_as_python(results: Sequence[Result]) -> str:
    """Users' text goes in only through `ascii`, which gives a literal. The same winners give the same file."""
    grouped: dict[tuple[str, str, str], dict[str, None]] = {}
    autotuned = [result for result in results if result.kernel.startswith("triton:")]
    usable = [(source, result) for result in autotuned if (source := autotuned_source(result))]
    if older := len(autotuned) - len(usable):
        tell(f"Leaving out {count(older, 'winner')} with no digest of the kernel's source. Run the program again.")
    if not usable:
        raise WarptuneError(
            "there is no winner of a `triton:` kernel to export. `warptune run -- COMMAND` stores a program's"
        )
    usable.sort(key=lambda pair: (pair[1].provenance.verified == "reference", pair[1].provenance.measured_at))
    for source, result in reversed(usable):
        problem, config = (dict(sorted(fields.items())) for fields in (result.problem, result.config))
        line = f"        Winner({result.provenance.triton!a}, {problem!a}, {config!a}),\n"
        grouped.setdefault((result.kernel, device_key(result.device), source), {})[line] = None
    entries = [f"    {key!a}: [\n{''.join(lines)}    ],\n" for key, lines in sorted(grouped.items())]
    return _HEADER + _standalone_source().removesuffix("{}\n") + "{\n" + "".join(entries) + "}\n"


def _standalone_source() -> str:
    """Read and not imported, as a client may have no torch."""
    spec = importlib.util.find_spec("warptune.runtime")
    return (Path(str(spec and spec.origin)).parent / "autotuning/standalone.py").read_text(encoding="utf-8")
