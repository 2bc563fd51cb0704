"""`warptune bench --fail-below`, against scripted workers."""

import json
import re

import pytest
from support.services.command import Command, finish
from support.services.dashboard import CONFIGS, dashboard

from warptune import Finalist


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with dashboard(f"sqlite:///{tmp_path_factory.mktemp('bench')}/warptune.db") as running:
        yield running


@pytest.fixture
def bench(site, tmp_path):
    """Each problem takes 10 µs, and its baseline the time given."""

    def run(*words, baselines, status, **fields):
        sizes = ",".join(str(n + 1) for n in range(len(baselines)))
        process = Command(tmp_path, "--server", site.url).start("bench", "marked", f"n={sizes}", *words)
        for time_us in baselines:
            timed = {"vendor": time_us} if time_us else {}
            site.finish(site.pool.next(), source="bench", eligible=False, baselines=timed, **fields)
        return finish(process, status)

    return run


def test_ratios_that_reach_the_bound_pass(bench):
    assert "No ratio is below 0.95×." in bench("--fail-below=0.95", baselines=[9.5, 12], status=0).stdout


def test_each_ratio_below_it_is_named_and_so_is_a_missing_baseline(bench):
    ended = bench("--fail-below=0.95", "--json", baselines=[9.49, 12, None], status=1)
    assert ended.stderr.splitlines()[-3:] == [
        "error: 2 of 3 ratios did not reach 0.95×:",
        "  n=1 on Test Card: 0.949×",
        "  n=3 on Test Card: no baseline was timed",
    ]
    assert len(json.loads(ended.stdout)["results"]) == 3


def test_each_given_config_must_reach_it(bench):
    slower = [Finalist(config=CONFIGS[1], time_us=20)]
    configs = ['--config={"block": 8}', '--config={"block": 4}']
    ended = bench("--fail-below=1", *configs, baselines=[10], runners_up=slower, status=1)
    assert re.search(r"1 of 2 ratios.*\n.* with block=4 .*: 0.500×", ended.stderr)


@pytest.mark.parametrize("words", [["--fail-below=nan"], ["--fail-below=0"], ["--fail-below=1", "--detach"]])
def test_a_check_that_could_not_fail_is_refused(site, tmp_path, words):
    before = site.operations.counts().jobs
    assert "--fail-below" in Command(tmp_path, "--server", site.url)("bench", "marked", "n=1", *words, status=2).stderr
    assert site.operations.counts().jobs == before
