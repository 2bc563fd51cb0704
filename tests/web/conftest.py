import pytest
from support.cases.samples import foreign_result
from support.cases.stored import CARD, OTHER_CARD
from support.kernels.marked import MARKUP
from support.services.dashboard import CONFIGS, dashboard

from warptune import Device, Finalist, Resources, Trial
from warptune.tuner.task import TaskFailed

MARKED_CARD = Device(name=MARKUP, target="sm_90", sm_count=1)


def stock(site):
    """Job 1 and result 1 have markup wherever text can go. Job 2 failed, and job 3 waits for a worker."""
    job = site.operations.tune("marked", [{"n": 64, "note": MARKUP}], device=MARKUP)
    script = site.pool.next()
    script.steps.put(Trial(problem={}, config=CONFIGS[-1], status="wrong", detail=MARKUP, command=f"launch {MARKUP}"))
    site.try_configs(script, CONFIGS[:-1])
    race = {
        "baselines": {MARKUP: 12.0},
        "runners_up": [Finalist(config=CONFIGS[7], time_us=10.5, spread=0.03)],
        "resources": Resources(shared_bytes=98304, registers=168, spills=16),
    }
    site.finish(script, CONFIGS[3], flops=4e9, bytes_moved=2e7, spread=0.01, default_time_us=80, notes=[MARKUP], **race)
    site.operations.wait(job.id)

    job = site.operations.tune("marked", [{"n": 65}], device=MARKUP)
    site.pool.next().stop(TaskFailed(MARKUP))
    site.operations.wait(job.id)

    for n in (16, 64, 256):
        metrics = {"flops": n * 1e7, "bytes_moved": 1e7}
        site.publish({"n": n}, baselines={"vendor": 12.5}, **metrics)
        site.publish({"n": n}, baselines={"vendor": 12.5 if n < 256 else 10.0}, device=OTHER_CARD, **metrics)
    site.operations.tune("marked", [{"n": 66}], device=OTHER_CARD.name)
    names = {"kernel": f"triton:{MARKUP}", "problem": {MARKUP: MARKUP}, "config": {MARKUP: MARKUP}}
    for device in (MARKUP, CARD.name):
        site.operations.publish(foreign_result(device, baselines={MARKUP: 1.0}, flops=1e9, bytes_moved=1e6, **names))


@pytest.fixture(scope="module")
def stocked(tmp_path_factory):
    """A service with something on every page. Tests may add to it."""
    with dashboard(f"sqlite:///{tmp_path_factory.mktemp('stocked')}/warptune.db", (CARD, MARKED_CARD)) as site:
        stock(site)
        yield site


@pytest.fixture
def stocked_postgres(postgres):
    with dashboard(postgres.new_database(), (CARD, MARKED_CARD)) as site:
        stock(site)
        yield site


@pytest.fixture
def site(tmp_path):
    with dashboard(f"sqlite:///{tmp_path}/warptune.db") as empty:
        yield empty
