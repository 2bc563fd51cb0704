"""When a search with no budget ends."""

import pytest

from warptune.tuner.search.stopping import Patience


def trials_until_spent(informed, last_gain, promise):
    patience, trials = Patience(informed), 0
    while not patience.is_spent:
        trials += 1
        patience.expect(promise)
        patience.observe(1000 * 0.9 ** min(trials, last_gain))
    return trials


@pytest.mark.parametrize(
    ("informed", "last_gain", "promise", "fruitless"),
    [(False, 5, 0.001, 24), (True, 5, 0.001, 24), (False, 5, 0.1, 96), (True, 5, 0.1, 34), (True, 50, 0.1, 96)],
)
def test_the_trials_that_follow_the_last_gain(informed, last_gain, promise, fruitless):
    assert trials_until_spent(informed, last_gain, promise) == last_gain + fruitless
