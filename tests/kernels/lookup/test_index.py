"""A family's neighbours come in one order, whether its winners are few enough to scan or are in a k-d tree."""

import json
import random
from datetime import UTC, datetime

import pytest

from warptune.kernels.core.problems import distance, parse_problem
from warptune.kernels.core.targets import nominal_device
from warptune.kernels.lookup.index import FamilyIndex
from warptune.kernels.lookup.query import Query
from warptune.kernels.matmul import Matmul


@pytest.mark.parametrize("count", [1, 64, 65, 300])
@pytest.mark.parametrize("reach", [1.0, 100.0])
def test_neighbours_are_all_within_reach_and_the_nearest_first(count, reach):
    kernel, chance, day = Matmul(), random.Random(count), datetime(2026, 1, 1, tzinfo=UTC)
    query = Query(kernel, parse_problem(kernel, {"m": 500, "n": 500, "k": 500}), nominal_device("sm_90"))
    stored = [{name: chance.randint(100, 1500) for name in "mnk"} for _ in range(count)]
    config = json.dumps(query.default())
    winners = [(n, n, "3.6.0", "code", json.dumps(each), config, "tuned", day, None) for n, each in enumerate(stored)]

    (stream,) = FamilyIndex().with_winners(winners, query).neighbours(query.sizes, lambda away: away > reach)
    found = list(stream)

    nearest_first = sorted(stored, key=lambda sizes: distance(query.sizes, sizes))
    assert [each.sizes for _, each in found] == [each for each in nearest_first if distance(query.sizes, each) <= reach]
    assert all(0 < distance(query.sizes, each.sizes) - at_least < 1e-6 for at_least, each in found)
