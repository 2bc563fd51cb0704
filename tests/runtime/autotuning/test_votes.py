"""The vote in a space, where a search has gone on to try every wrong config."""

import itertools
import random
from typing import NamedTuple

import pytest

from warptune.runtime.autotuning.votes import leading, poll_of


class Config(NamedTuple):
    block: int
    option: int

    @property
    def kwargs(self):
        return {"BLOCK": self.block}


def outcomes(blocks, options, is_wrong):
    space = [*itertools.starmap(Config, itertools.product(range(blocks), range(options)))]
    for seed in range(40):
        sample = poll_of(random.Random(seed).sample(space, len(space)), ["BLOCK"])
        groups = [*filter(is_wrong, space)], [config for config in sample.voters if not is_wrong(config)]
        yield {(0,): "wrong", (1,): "right"}.get(tuple(leading(groups, ["BLOCK"], sample)), "tie")


@pytest.mark.parametrize(("blocks", "options"), [(3, 48), (16, 6), (60, 6), (150, 3)])
def test_a_wrong_minority_never_wins(blocks, options):
    assert "wrong" not in outcomes(blocks, options, lambda config: config.option < options // 2)
    assert "wrong" not in outcomes(blocks, options, lambda config: config.block < blocks // 2)


@pytest.mark.parametrize(("blocks", "options"), [(3, 48), (5, 20), (61, 2)])
def test_where_every_vote_is_cast_a_lead_of_one_decides(blocks, options):
    assert {*outcomes(blocks, options, lambda config: config.block < blocks // 2)} == {"right"}


def test_a_rare_wrong_option_loses():
    assert {*outcomes(6, 24, lambda config: config.option == 0)} == {"right"}
