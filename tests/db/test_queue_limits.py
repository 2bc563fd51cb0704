from concurrent.futures import ThreadPoolExecutor

import pytest
from support.cases.finished_jobs import queue_job

from warptune import QueueFull
from warptune.db import jobs
from warptune.db.core.paging import Window
from warptune.db.jobs import Retry, cancel_job, list_jobs
from warptune.db.reports.counts import count


@pytest.mark.parametrize(("limit", "size"), [("MOST_QUEUED_JOBS", 3), ("MOST_QUEUED_PROBLEMS", 7)])
def test_submissions_at_one_moment_do_not_pass_a_limit(database, monkeypatch, limit, size):
    monkeypatch.setattr(f"warptune.db.jobs.{limit}", size)
    first = queue_job(database, [1, 2], Retry("key", "request"))
    with ThreadPoolExecutor(8) as threads:
        faults = [each.exception() for each in [threads.submit(queue_job, database, [1, 2]) for _ in range(8)]]
    assert [type(fault) for fault in faults if fault] == [QueueFull] * 6
    assert count(database).queued_problems == 6
    assert queue_job(database, [1, 2], Retry("key", "request")) == first
    cancel_job(database, first)
    assert queue_job(database, [1, 2]) > first


def test_large_jobs_make_short_pages_that_add_up(database, monkeypatch):
    monkeypatch.setattr(jobs, "_PROBLEMS_ON_A_PAGE", 4)
    for size in (1, 2, 5, 3, 1):
        queue_job(database, range(size))
    pages = [list_jobs(database, None, None, Window(10))]
    while pages[-1].next:
        pages.append(list_jobs(database, None, None, Window.of(10, pages[-1].next)))
    assert [[len(job.problems) for job in page.items] for page in pages] == [[1, 3], [5], [2, 1]]
