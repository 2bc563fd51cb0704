"""Jobs with their trials, written as the scheduler writes them."""

from support.cases.stored import CARD, result_for

from warptune import Trial
from warptune.db.devices import remember_device
from warptune.db.jobs import add_job
from warptune.db.problems import KeyedProblem
from warptune.db.scheduling.outcomes import record_result, record_trials
from warptune.db.scheduling.queue import claim_in_turns
from warptune.records import JobRequest


def claim(database, job_id):
    return next(iter(claim_in_turns(database, [job_id], 1, rounds=1)), None)


def record_trial(database, held, trial):
    """Whether the claim still holds."""
    return bool(record_trials(database, [(held, trial)]))


def keyed(n):
    return KeyedProblem("tiny", {"n": n}, f'{{"n":{n}}}', "{}", {"n": n})


def queue_job(database, sizes, retry=None):
    with database.write() as connection:
        remember_device(connection, CARD)
    return add_job(database, JobRequest(kernel="tiny", problems=[{}]), CARD.name, list(map(keyed, sizes)), retry)


def run_job(database, n, trials, *, winner=1, **result):
    """Block b takes b µs, but each tenth fails. With no `winner` the job is left running."""
    held = claim(database, queue_job(database, [n]))
    for block in range(1, trials + 1):
        outcome = {"status": "ok", "time_us": block} if block % 10 else {"status": "crashed"}
        record_trial(database, held, Trial(problem={"n": n}, config={"block": block}, **outcome))
    if winner:
        won = result_for({"n": n}, {"block": winner}, **{"source": "tuned", **result})
        record_result(database, held, won, lambda rival: (rival.provenance.measured_at,))
    return held
