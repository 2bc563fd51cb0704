"""`warptune doctor`"""

import os
import queue
import threading
from collections.abc import Callable
from functools import partial

from warptune._format import count
from warptune.cli import _checkups as checkups
from warptune.cli import _options as options
from warptune.cli._checkups import Finding
from warptune.cli._output import Output, plain
from warptune.errors import WarptuneError

_PATIENCE_S = 60
_DATABASE_PATIENCE_S = 15
_STYLES = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": "dim"}


def doctor(server: options.Server = None, db: options.Database = None, as_json: options.AsJson = False) -> None:
    """Check this machine's versions, driver and compiler, the database and the service."""
    out, server = Output(as_json), server or os.environ.get("WARPTUNE_SERVER")
    checks: dict[str, tuple[Callable[[], Finding], float]] = {
        "versions": (checkups.versions, _PATIENCE_S),
        "driver": (checkups.driver, _PATIENCE_S),
        "compiler": (checkups.compiler, _PATIENCE_S),
        "database": (partial(checkups.database, db, server), _DATABASE_PATIENCE_S),
        "service": (partial(checkups.service, server), _PATIENCE_S),
    }
    findings = {}
    for name, (check, patience_s) in checks.items():
        findings[name] = status, detail = _run(check, patience_s)
        out.line(plain(name.ljust(10), "bold"), plain(status.ljust(9), _STYLES[status]), detail)
    failed = [name for name, finding in findings.items() if finding[0] == "failed"]
    items = [{"check": name, "status": status, "detail": detail} for name, (status, detail) in findings.items()]
    out.document({"passed": not failed, "items": items})
    if failed:
        raise WarptuneError(f"{count(len(failed), 'check')} failed: {', '.join(failed)}")


def _run(check: Callable[[], Finding], patience_s: float) -> Finding:
    """In a thread that can be left behind, as a sick driver or database may never answer."""
    found: queue.Queue[Finding] = queue.Queue()

    def attempt() -> None:
        try:
            found.put(check())
        except WarptuneError as error:
            found.put(("failed", str(error)))
        except Exception as error:
            found.put(("failed", f"{type(error).__name__}: {error}"))

    threading.Thread(target=attempt, daemon=True).start()
    try:
        return found.get(timeout=patience_s)
    except queue.Empty:
        return "failed", f"no answer within {patience_s:g} s"
