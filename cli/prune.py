"""`warptune prune`"""

import os
from datetime import UTC, datetime, timedelta
from typing import Annotated

from typer import Option

from warptune._format import count
from warptune.cli import _options as options
from warptune.cli._output import Output
from warptune.errors import InvalidInput


def prune(
    older_than: Annotated[
        int, Option(metavar="DAYS", min=0, max=36_500, help="Only jobs that ended at least this long ago.")
    ],
    keep: Annotated[
        int, Option(metavar="N", min=0, help="Trials kept for each problem of a job, for later searches to learn from.")
    ] = 32,
    dry_run: Annotated[bool, Option("--dry-run", help="Count, and delete nothing.")] = False,
    db: options.Database = None,
    as_json: options.AsJson = False,
) -> None:
    """Delete most trials of old jobs, and old recorded calls. Jobs and results are kept."""
    if os.environ.get("WARPTUNE_SERVER") and not db:
        raise InvalidInput("prune works on a database, not through WARPTUNE_SERVER. Name the service's with --db.")
    from warptune.db.core.database import Database
    from warptune.db.core.urls import resolve_url
    from warptune.db.pruning import prune_trials
    from warptune.db.recorded_calls import prune_calls

    # Opening it would make it, and a nightly prune of a mistyped path would then succeed for ever.
    if (url := resolve_url(db)).drivername == "sqlite" and not os.path.exists(str(url.database)):
        raise InvalidInput(f"there is no database at {url.database}. Name the service's with --db.", "db")
    out = Output(as_json)
    database, before = Database(db), datetime.now(UTC) - timedelta(days=older_than)
    try:
        pruned = prune_trials(database, before, keep, dry_run=dry_run)
        calls = prune_calls(database, before, dry_run=dry_run)
    finally:
        database.close()
    out.document({**pruned._asdict(), "recorded_calls": calls, "dry_run": dry_run})
    did = "Would delete" if dry_run else "Deleted"
    out.line(f"{did} {pruned.deleted:,} of the old jobs' {sum(pruned):,} trials in {database.name}.")
    if calls:
        out.line(f"{did} {count(calls, 'recorded call')}.")
