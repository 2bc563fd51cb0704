"""The tile scheduler of the Gluon attention kernels, which cannot themselves be interpreted."""

import pytest
from support.cases.attention_schedule import check


@pytest.mark.parametrize("seed", range(24))
def test_each_row_is_visited_once_and_sees_each_of_its_keys_once_and_no_other(interpreted, seed):
    interpreted(check, seed)
