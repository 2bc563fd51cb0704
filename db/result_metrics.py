"""Each result's time, speedup and throughput in a narrow row, so that reports need not parse its JSON record."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, exists, tuple_, update

from warptune.db.core.tables import result_metrics
from warptune.records import INTERPRETER, Result, device_key

_newer = result_metrics.alias("newer")
_SUPERSEDE = (
    update(result_metrics)
    .where(
        result_metrics.c.device == bindparam("on"),
        result_metrics.c.problem_id == bindparam("problem"),
        result_metrics.c.latest,
    )
    .where(
        exists().where(
            _newer.c.device == result_metrics.c.device,
            _newer.c.problem_id == result_metrics.c.problem_id,
            _newer.c.served,
            tuple_(_newer.c.measured_at, _newer.c.id) > tuple_(result_metrics.c.measured_at, result_metrics.c.id),
        )
    )
    .values(latest=False)
)


def add_metrics(connection: Connection, added: Sequence[tuple[int, int, Result]]) -> None:
    """For results just stored, as (id, problem's id, result). Writers must take turns."""
    rows = [{"id": result_id, "problem_id": problem_id, **_row(result)} for result_id, problem_id, result in added]
    connection.execute(result_metrics.insert(), rows)
    touched = {(row["device"], row["problem_id"]) for row in rows}
    connection.execute(_SUPERSEDE, [{"on": device, "problem": problem_id} for device, problem_id in touched])


def _row(result: Result) -> dict[str, Any]:
    best = result.model_copy(update={"time_us": min([result.time_us, *result.baselines.values()])})
    ceilings = result.provenance.ceilings
    speeds = {
        "ratio": result.speedup,
        "gain": result.default_time_us and result.default_time_us / result.time_us,
        "tflops": result.tflops,
        "gigabytes_per_s": result.gigabytes_per_s,
        "best_tflops": max(best.tflops or 0, ceilings.tflops if ceilings else 0),
        "best_gigabytes_per_s": max(best.gigabytes_per_s or 0, ceilings.gigabytes_per_s if ceilings else 0),
    }
    on_gpu = result.device != INTERPRETER
    kept = {name: value if on_gpu and value and 1e-30 < value < 1e30 else None for name, value in speeds.items()}
    served = result.eligible or result.match is not None
    return {
        **kept,
        "log_ratio": kept["ratio"] and math.log(kept["ratio"]),
        "kernel": result.kernel,
        "device": device_key(result.device),
        "triton": result.provenance.triton,
        "fingerprint": result.provenance.fingerprint,
        "source": result.source,
        "measured_at": result.provenance.measured_at,
        "time_us": result.time_us,
        "spread": min(max(result.spread or 0.0, 0.0), 1.0),
        "rivals": zlib.crc32(repr(sorted(result.baselines)).encode()),
        "served": served,
        "latest": served,
    }
