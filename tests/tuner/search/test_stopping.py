"""When a search with no budget ends."""

import pytest

from warptune.tuner.search.stopping import EarlyStopping


def trials_until_spent(has_history, last_gain, promise):
    stopping, trials = EarlyStopping(has_history), 0
    while not stopping.should_stop:
        trials += 1
        stopping.expect(promise)
        stopping.observe(1000 * 0.9 ** min(trials, last_gain))
    return trials


@pytest.mark.parametrize(
    ("has_history", "last_gain", "promise", "since_best"),
    [(False, 5, 0.001, 24), (True, 5, 0.001, 24), (False, 5, 0.1, 96), (True, 5, 0.1, 34), (True, 50, 0.1, 96)],
)
def test_the_trials_that_follow_the_last_gain(has_history, last_gain, promise, since_best):
    assert trials_until_spent(has_history, last_gain, promise) == last_gain + since_best
