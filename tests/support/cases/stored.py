"""Records and helpers for the tests of storage and scheduling."""

import subprocess
import sys
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from support.services.server import wait_until

from warptune import Device, Provenance, Result

CARD = Device(name="Test Card", target="sm_90", sm_count=132, memory_bytes=2**30)
OTHER_CARD = Device(name="Other Card", target="gfx942", sm_count=304, memory_bytes=2**30)


def result_for(problem, config, *, kernel="tiny", device=CARD, day=0, triton="3.6.0", fingerprint="f", **fields):
    measured_at = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=day)
    origin = Provenance(device=device, triton=triton, fingerprint=fingerprint, measured_at=measured_at)
    fields = {"time_us": 10.0, **fields}
    return Result(kernel=kernel, problem=problem, device=device.name, config=config, provenance=origin, **fields)


def eventually(probe, timeout=90):
    return wait_until(probe, "it to come true", timeout, pause=0.01)


@contextmanager
def python_process(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()
