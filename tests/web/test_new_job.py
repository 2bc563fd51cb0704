"""The form for a new job."""

import html
import re

import pytest
from support.cases.stored import OTHER_CARD
from support.kernels.marked import MARKUP

from warptune._fields import problem_fields

FORM = {"kernel": "marked", "device": OTHER_CARD.name, "problem.n": "8"}


def submitted(site, changes):
    response = site.http.post("/jobs/new", data=FORM | changes)
    assert response.status_code == 303, errors_in(response)
    job_id = int(response.headers["location"].removeprefix("/jobs/"))
    return site.operations.cancel(job_id)


def errors_in(response):
    found = re.findall(r'id="about-([\w.]+)">\s*(?:<p class="reason">)?([^<]*)</p>', response.text)
    return {name: html.unescape(message) for name, message in found}


def test_the_fields_come_from_the_schema(stocked):
    fields = problem_fields(stocked.operations.kernel("marked").problem_schema)
    assert [(each.name, each.required, each.default, each.choices, each.is_number) for each in fields] == [
        ("n", True, "", [], True),
        ("scale", False, "1.0", [], True),
        ("rounding", False, "up", ["up", "down"], False),
        ("masked", False, "true", ["false", "true", "null"], False),
        ("note", False, "", [], False),
    ]


def test_lists_of_numbers_combine_and_text_stays_whole(stocked):
    typed = {"problem.n": "1, 2 2", "problem.scale": "0.5,2", "problem.note": "a, b", "problem.masked": "null"}
    rest = {"rounding": "up", "masked": None, "note": "a, b"}
    assert submitted(stocked, typed).problems == [{"n": n, "scale": s, **rest} for n in (1, 2) for s in (0.5, 2)]


def test_a_suite_takes_the_fields_that_are_filled_in(stocked):
    job = submitted(stocked, {"suite": "small", "problem.n": "", "problem.rounding": "down", "mode": "bench"})
    assert (job.mode, [(each["n"], each["rounding"]) for each in job.problems]) == ("bench", [(1, "down"), (2, "down")])


def test_the_options_reach_the_job(stocked):
    typed = {"trials": "5", "seconds": "1.5", "seed": "3", "sampler": "tpe", "trial_timeout_s": "9"}
    job = submitted(stocked, typed | {"only": "block=2,4", "configs": "block=2\r\n\r\nblock=4 unroll=3"})
    assert (job.trials, job.seconds, job.seed, job.sampler, job.trial_timeout_s) == (5, 1.5, 3, "tpe", 9)
    assert (job.only, job.configs) == ({"block": [2, 4]}, [{"block": "2"}, {"block": "4", "unroll": "3"}])


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"problem.n": ""}, {"problem.n": "Give a value"}),
        ({"problem.n": "4,096"}, {"problem.n": "write 4096"}),
        ({"problem.n": ","}, {"problem.n": "valid integer"}),
        ({"problem.n": " ".join(map(str, range(1, 10_002)))}, {"problem.n": "at most 10,000"}),
        ({name: " ".join(map(str, range(1, 102))) for name in ("problem.n", "problem.scale")}, {"problem": "10,201"}),
        (
            {"problem.n": "8, 0", "problem.scale": "nan", "trials": "1.5", "seconds": "inf", "only": "block='"},
            {
                "problem.n": "than 0",
                "problem.scale": "finite",
                "trials": "integer",
                "seconds": "finite",
                "only": "quot",
            },
        ),
        ({"problem.note": "a\0"}, {"problem.note": "printable"}),
        ({"suite": "smal"}, {"suite": "Did you mean 'small'"}),
        ({"device": MARKUP + "?"}, {"device": MARKUP}),
        ({"device": ""}, {"device": "several are attached"}),
        ({"only": "blok=1"}, {"only": "Did you mean 'block'"}),
        ({"configs": "block=3"}, {"configs": "block"}),
        ({"mode": "bench", "only": "block=1"}, {"only": "searches nothing"}),
        (
            {"kernel": "matmul", **{f"problem.{name}": "7" for name in "mnk"}, "problem.epilogue": "swiglu"},
            {"problem": "even"},
        ),
    ],
)
def test_each_error_is_beside_its_field_and_what_was_typed_is_kept(stocked, changes, expected):
    before = stocked.operations.counts().jobs
    response = stocked.http.post("/jobs/new", data=FORM | {"seed": "12345"} | changes)
    errors = errors_in(response)
    assert (response.status_code, errors.keys()) == (422, expected.keys())
    for name, part in expected.items():
        assert part in errors[name]
        assert "problems[" not in errors[name]
    assert 'value="12345"' in response.text
    assert stocked.operations.counts().jobs == before
