"""`kill -9` in mid-job, on SQLite and on PostgreSQL."""

import json
import signal
from urllib.parse import urlsplit

from support.services.server import Server, still_alive, wait_until

TRIALS = 24


def test_a_killed_service_resumes_its_job(tmp_path, database_url):
    with Server(tmp_path, db=database_url) as first:
        job = first.client.tune("paced", [{"n": 64, "pause_ms": 50}], trials=TRIALS)
        waiting = first.client.tune("paced", [{"n": 128}], trials=2)
        wait_until(lambda: len(list(first.client.trials(job.id))) >= 3, "three trials")
        children = first.children()
        acknowledged = list(first.client.trials(job.id))
        assert first.stop(signal.SIGKILL) == -signal.SIGKILL
    assert len(acknowledged) < TRIALS
    assert children
    wait_until(lambda: not still_alive(children), "the children to end", timeout=10)

    with Server(tmp_path, db=database_url, port=urlsplit(first.url).port) as second:
        finished = [second.client.wait(each.id) for each in (job, waiting)]
        trials = list(second.client.trials(job.id))
        assert second.client.best("paced", job.problems[0]).result == finished[0].results[0]
    assert [(each.state, len(each.results)) for each in finished] == [("succeeded", 1)] * 2
    assert trials[: len(acknowledged)] == acknowledged
    assert len(trials) == len({json.dumps(trial.config, sort_keys=True) for trial in trials}) == TRIALS
    assert {trial.status for trial in trials} == {"ok"}
