"""What the pages say, read over HTTP."""

import html
import json
import re
import shlex
from urllib.parse import parse_qsl, urlsplit

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.cases.samples import foreign_result
from support.cases.stored import CARD, OTHER_CARD, eventually
from support.kernels.marked import MARKUP
from support.services.dashboard import CONFIGS, dashboard

from warptune import Ceilings, Trial

ROUTES = {
    "/jobs": ["state", "cursor"],
    "/jobs/1": ["problem", "problems_page", "x", "y", "status", "order", "page"],
    "/jobs/1/parameters": ["problem", "x", "y"],
    "/jobs/new": ["kernel", "suite", "device", "mode", "problem.dtype"],
    "/results": ["kernel", "device", "problem", "show", "sort", "order", "page", "x", "y"],
    "/jobs/new/problems": ["kernel", "suite", "job", "problem.n", "reading.problem.n"],
    "/tokens": ["kernel", "device", "problem", "over"],
    "/kernels/marked": ["target", "source"],
    "/compare": ["a.device", "a.triton", "a.date", "a.job", "b.device", "b.date", "kernel", "show", "page"],
}


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())


def read(site, path, **query):
    response = site.http.get(path, params=query or None)
    assert response.status_code == 200, words(response.text)
    return response.text


def rows(page, table):
    body = re.search(rf'<table id="{table}".*?<tbody>(.*?)</tbody>', page, re.DOTALL)[1]
    return [words(row) for row in body.split("</tr>")[:-1]]


def traces(page, plot):
    return json.loads(re.search(rf"""id="{plot}".*? figure='(.*?)'""", page)[1])["data"]


@pytest.mark.parametrize("fixture", ["site", "stocked", "stocked_postgres"])
def test_every_kind_of_link_leads_to_a_page(request, fixture):
    site, waiting, seen = request.getfixturevalue(fixture), ["/"], set()
    while waiting:
        path = urlsplit(link := waiting.pop()).path
        # One link for each page and parameter, and not for each combination.
        kinds = {(re.sub(r"\d+", "", path), name) for name, _ in parse_qsl(urlsplit(link).query)} | {path}
        if not kinds <= seen and not path.startswith(("/static", "/openapi", "/metrics")):
            seen |= kinds
            waiting += map(html.unescape, re.findall(r'(?:href|src)="(/[^"#]*)', read(site, link)))
    assert {"/jobs", "/jobs/new", "/results", "/compare", "/tokens", "/docs", "/kernels/matmul"} <= seen
    assert fixture == "site" or {"/jobs/1/parameters", "/results/1", ("/compare", "b.job"), ("/results", "y")} <= seen


@settings(max_examples=120)
@given(st.data())
def test_no_query_breaks_a_page(stocked, data):
    path = data.draw(st.sampled_from(sorted(ROUTES)))
    odd = ["", "0", "1", "-1", "9" * 30, "10000000", "\0", "9999-12-31", "0001-01-01", "n='", CARD.name, "time_us"]
    odd += ["marked", "marked n=1,2", "marked scale=2", "n=,", "=", "14,336"]
    query = data.draw(st.dictionaries(st.sampled_from(ROUTES[path]), st.sampled_from(odd) | st.text(), max_size=3))
    assert stocked.http.get(path, params=query).status_code in (200, 404, 422)


@pytest.mark.parametrize("path", ["/results/0", f"/results/{2**64}", "/jobs/999", "/jobs/1?problem=2", "/kernels/no"])
def test_what_does_not_exist_is_not_found(stocked, path):
    assert stocked.http.get(path).status_code == 404


def test_extreme_metrics_break_no_page(site):
    for n, (time_us, other) in enumerate([(5e-324, 1e308), (8e10, 5e-324), (1.0, 1.0)], 1):
        for device in (CARD, OTHER_CARD):
            metrics = {"flops": other, "bytes_moved": -other, "spread": -other, "default_time_us": other}
            site.publish({"n": n}, time_us=time_us, baselines={"vendor": other}, device=device, **metrics)
    for path in (
        "/",
        "/results?y=time_us",
        "/results?y=ratio",
        "/tokens?problem=marked",
        "/results/1",
        "/results/3",
        "/compare?a.device=test_card&b.device=other_card",
    ):
        read(site, path)


def test_the_overview_averages_each_problems_served_ratio(site):
    site.publish({"n": 1}, baselines={"vendor": 1.0}, day=0)
    site.publish({"n": 1}, baselines={"vendor": 40.0, "slow": 99.0}, day=1)
    site.publish({"n": 2}, baselines={"vendor": 5.625, "slow": 9.0}, triton="3.0.0")
    site.publish({"n": 3})
    site.publish({"n": 4}, baselines={"fallback": 60.0})
    site.publish({"n": 1}, baselines={"vendor": 2.0}, day=2, eligible=False)
    assert sorted(rows(read(site, "/"), "speedups")) == [
        "marked Test Card 1 6.00× 6.00× fallback",
        "marked Test Card 1 stale 2 1.50× 0.56× slow, vendor",
        "marked Test Card 1 – – none",
    ]


def test_a_damaged_result_is_left_out_until_it_is_mended(site):
    for n in (1, 2):
        site.publish({"n": n}, baselines={"vendor": 10.0})
    with site.operations.database.write() as connection:
        connection.exec_driver_sql("UPDATE results SET record = '{' WHERE id = 2")
    assert [row.split()[1] for row in rows(read(site, "/results"), "results")] == ["n=1"]
    assert rows(read(site, "/"), "speedups") == ["marked Test Card 1 1.00× 1.00× vendor"]
    assert "record 2 in the database is damaged" in site.http.get("/results/2").text
    site.publish({"n": 2}, baselines={"vendor": 10.0})
    assert len(rows(read(site, "/results"), "results")) == 2


def test_the_form_takes_any_spelling_of_a_device(site):
    site.publish({"n": 1}, device=OTHER_CARD)
    assert '<option value="Other Card" selected>' in read(site, "/jobs/new", device="other_card")


def test_a_field_that_no_kernel_has_is_compared_with_all_of_theirs(site):
    response = site.http.get("/results", params={"problem": "epilog=gelu"})
    assert response.status_code == 422
    assert "Did you mean 'epilogue'" in words(response.text)


def test_the_overview_says_what_runs_and_why_a_job_waits(site):
    site.publish({"n": 1}, device=OTHER_CARD)
    site.operations.tune("marked", [{"n": 5}], device=OTHER_CARD.name)
    site.operations.tune("marked", [{"n": 6}, {"n": 7}], device=CARD.name)
    site.try_configs(site.pool.next(), CONFIGS[:2])
    eventually(lambda: "1 of 1 busy" in (shown := words(read(site, "/"))) and "n=6 2 trials, best 40.0 µs" in shown)
    running, waiting = rows(read(site, "/"), "queue")
    assert running.startswith("#2 tune marked running n=6 and 1 more Test Card 2")
    assert "Waiting: no worker for Other Card" in waiting


def test_a_result_is_marked_with_what_weakens_it(site):
    site.publish({"n": 1})
    site.publish({"n": 2}, triton="3.0.0")
    site.publish({"n": 3}, fingerprint="older")
    site.publish({"n": 4}, device=OTHER_CARD)
    disturbed = site.result({"n": 5})
    disturbed.provenance.disturbances = ["the clock was throttled"]
    site.operations.publish(disturbed)
    site.operations.tune("marked", [{"n": 6}], device=CARD.name)
    site.finish(site.pool.next(), source="shipped")
    eventually(lambda: len(rows(read(site, "/results"), "results")) == 6)
    marks = [re.search(r"Card (.*?) 10.0 µs", row)[1] for row in reversed(rows(read(site, "/results"), "results"))]
    assert marks == [
        *(f"{mark}published" for mark in ("", "stale ", "stale ", "compiled only ", "disturbed ")),
        "shipped",
    ]
    for number, reason in ((2, "Triton 3.0.0"), (3, "code has changed"), (4, "gfx942"), (5, "clock was throttled")):
        assert reason in words(read(site, f"/results/{number}"))


def test_the_plots_show_the_baseline_and_the_highest_measured_speeds(stocked):
    page = read(stocked, "/results", kernel="marked", device=OTHER_CARD.name)
    ours, theirs, _ = traces(page, "speed-plot")
    assert (ours["x"], ours["y"], theirs["y"]) == ([16, 64, 256], [16, 64, 256], pytest.approx([12.8, 51.2, 256]))
    roof, points = traces(page, "roofline")
    assert roof["name"] == "highest measured: 1,000 GB/s, 256 TFLOP/s"
    assert (roof["x"][1], sorted(points["x"])) == (256, [16, 64, 256])


def test_a_result_shows_its_race_and_resources(stocked):
    page = read(stocked, "/results/1")
    race = ["This config 10.0 µs 1.0% –", f"{MARKUP}={MARKUP} 10.5 µs 3.0% +5.0% time"]
    assert rows(page, "race") == [*race, f"{MARKUP} baseline 12.0 µs – +20.0% time"]
    assert re.search("96 KiB of 227 KiB.*168 a thread.*16 bytes a thread", words(page))


@pytest.mark.parametrize(("number", "config"), [(1, CONFIGS[3]), (8, {MARKUP: MARKUP})])
def test_the_lines_of_a_result_fetch_it(stocked, capsys, number, config):
    python, curl = map(
        html.unescape, re.findall(r"<pre .*?>(.*?)</pre>", read(stocked, f"/results/{number}"), re.DOTALL)
    )
    exec(python, scope := {})
    scope["client"].close()
    assert capsys.readouterr().out == f"exact {config}\n"
    program, address = shlex.split(curl)
    assert (program, httpx.get(address).json()["config"]) == ("curl", config)


def test_a_comparison_flags_the_slowdown(stocked):
    page = read(stocked, "/compare", **{"a.device": CARD.name, "b.device": OTHER_CARD.name})
    assert rows(page, "pairs")[0] == (
        "marked n=256 1.25× vendor 12.5 µs 1.00× vendor 10.0 µs -20.0% noise 2.0% slower 10.0 µs → 10.0 µs"
    )
    assert ["within noise" in row for row in rows(page, "pairs")] == [False, True, True, False]
    assert "only in A" in rows(page, "pairs")[-1]


def test_a_kernel_says_where_it_has_run(stocked):
    page = read(stocked, "/kernels/marked")
    ran, compiled = rows(page, "implementations")
    assert ran == "default run on hardware sm_90"
    assert compiled.startswith("default compiled only sm_80")
    assert "32 combinations" in page
    assert "class Marked(Kernel):" in words(page)


def test_one_slow_trial_is_not_blamed_on_each_of_its_values(site):
    site.operations.tune("marked", [{"n": 1}])
    script = site.pool.next()
    times = {(a, b, 0): 10 + 2 * a + 0.01 * b for a in (0, 1) for b in range(4)} | {(0, 9, 9): 30}
    for values, time_us in times.items():
        script.steps.put(Trial(problem={}, config=dict(zip("abc", values, strict=True)), status="ok", time_us=time_us))
    site.finish(script)
    site.operations.wait(1)
    shown = words(read(site, "/jobs/1/parameters"))
    assert re.findall(r"\b([abc]) (\S+×|unsure)", shown) == [("a", "1.20×"), ("b", "unsure"), ("c", "unsure")]
    assert "9 +200.0%? (1)" in shown


def test_a_sweep_of_many_problems_is_paged(site):
    site.operations.cancel(site.operations.tune("marked", [{"n": n} for n in range(1, 61)]).id)
    assert [row.split()[0] for row in rows(read(site, "/jobs/1", problems_page=3), "problems")] == [
        f"n={n}" for n in range(51, 61)
    ]


def test_a_reader_is_shown_no_form_that_writes(tmp_path):
    with dashboard(f"sqlite:///{tmp_path}/warptune.db", token="write", read_token="read") as site:
        site.operations.tune("marked", [{"n": 1}])
        for token, expected in (("read", {"/logout"}), ("write", {"/logout", "/jobs/new", "/jobs/1/cancel"})):
            site.http.post("/login", data={"token": token})
            pages = "".join(read(site, path) for path in ("/", "/jobs/new", "/jobs/1", "/kernels/marked"))
            assert set(re.findall(r'method="post" action="(.*?)"', pages)) == expected
            assert ('href="/jobs/new' in pages) == (token == "write")


def test_an_open_service_has_no_sign_out(stocked):
    assert "/logout" not in read(stocked, "/")


def test_the_roof_is_at_least_the_ceilings_that_were_measured(site):
    result = foreign_result(flops=1e6, bytes_moved=1e4)
    result.provenance.ceilings = Ceilings(gigabytes_per_s=4000, tflops=800)
    site.operations.publish(result.model_copy(update={"kernel": "triton:in.fp8", "flops": 1e12}))
    site.operations.publish(result)
    roof, _ = traces(read(site, "/results"), "roofline")
    assert roof["name"] == "highest measured: 4,000 GB/s, 800 TFLOP/s"
