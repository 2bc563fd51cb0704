"""`warptune replay`"""

import os
import statistics
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from warptune._format import MISSING, format_fields
from warptune.cli import _options as options
from warptune.cli._output import Output


def replay(
    space: Annotated[Path, Argument(metavar="SPACE.csv[.gz]", help="As `export --format space` writes it.")],
    trials: Annotated[
        int | None, Option(min=1, max=100_000, metavar="N", help="The budget of each run. Default: as a job with none.")
    ] = None,
    seeds: Annotated[int, Option(min=1, max=1_000, metavar="S", help="How many runs.")] = 8,
    history: Annotated[
        list[Path] | None, Option(metavar="SPACE.csv[.gz]", help="An earlier problem's trials. May be repeated.")
    ] = None,
    sampler: options.Sampler = "auto",
    as_json: options.AsJson = False,
) -> None:
    """Score the search on a recorded space, with no GPU."""
    from warptune.tuner.process.platform import SINGLE_THREADED, require_triton
    from warptune.tuner.search.replay import read_recorded

    out, recorded, earlier = Output(as_json), read_recorded(space), [read_recorded(path) for path in history or ()]
    require_triton()
    os.environ.update(SINGLE_THREADED)
    from warptune.tuner.search.replay import SearchReplay

    replayed = SearchReplay(recorded, earlier)
    runs = [replayed.run(trials, seed, sampler) for seed in range(seeds)]
    mean = statistics.fmean(run.fraction_of_best for run in runs)
    listed = [
        {"seed": run.seed, "configs": [seen.config for seen in run.tried], "fraction_of_best": run.fraction_of_best}
        for run in runs
    ]
    out.document({"runs": listed, "mean_fraction_of_best": mean})
    rows = []
    for run in runs:
        best = min((seen for seen in run.tried if seen.time_us), key=lambda seen: seen.time_us or 0, default=None)
        found = format_fields(best.config) if best else MISSING
        rows.append([str(run.seed), f"{len(run.tried):,}", f"{run.fraction_of_best:.3f}", found])
    out.table([">seed", ">trials", ">of best speed", "config"], rows)
    out.line(f"Mean fraction of the best config's speed: {mean:.3f}")
