"""How the results page joins problems in curves."""

from warptune.db.reports.results import Point
from warptune.web.plots.base import SERIES
from warptune.web.plots.speed import sizes_of, speed_against

# Each n has its own k, and two values of m.
SIZES = [{"m": m, "n": n, "k": 2 * n} for n in range(1, len(SERIES) + 3) for m in (1, 2)]
POINTS = [Point(at, sizes | {"dtype": "float16"}, sizes, 1.0, None, None, None) for at, sizes in enumerate(SIZES)]


def test_the_first_size_is_the_one_that_makes_curves():
    assert sizes_of(POINTS)[0] == "m"


def test_many_points_that_make_no_curve_are_one_series_of_dots():
    [trace] = speed_against(POINTS, "n", "time_us").figure["data"]
    assert (trace["mode"], len(trace["x"])) == ("markers", len(POINTS))


def test_every_point_is_drawn_and_a_curve_is_named_by_what_sets_it_apart():
    curves = speed_against(POINTS, "m", "time_us")
    traces = curves.figure["data"]
    assert sum(len(trace["x"]) for trace in traces) == len(POINTS)
    assert curves.left_out == 2
    assert not [trace["name"] for trace in traces if "dtype" in trace["name"]]
