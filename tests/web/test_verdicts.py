"""In Chromium: that no page misleads, and that no form loses what was typed.

The tests share a service, so each has problems of its own. What rests on a query runs on both databases.
"""

import json
import re
import shlex
from datetime import UTC, datetime, timedelta
from urllib.parse import urlencode

import httpx
import pytest
from playwright.sync_api import expect
from support.cases.stored import CARD, OTHER_CARD
from support.kernels.marked import MARKUP
from support.services.dashboard import CONFIGS, dashboard, visit

from warptune import Ceilings, Finalist, Trial
from warptune.db.pruning import prune_trials
from warptune.tuner.task import TaskFailed

expect.set_options(timeout=120_000)
FAST = {"implementation": "fast", "block": 16, "stages": 2}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with dashboard(f"sqlite:///{tmp_path_factory.mktemp('shared')}/warptune.db") as site:
        site.publish({"n": 1}, device=OTHER_CARD)  # It has no worker, so the forms' jobs stay queued.
        yield site


@pytest.fixture(scope="module")
def shared_postgres(postgres):
    with dashboard(postgres.new_database(), token="write") as site:
        site.publish({"n": 1}, device=OTHER_CARD)
        yield site


@pytest.fixture
def guarded(shared_postgres, page):
    page.request.post(shared_postgres.url + "/login", form={"token": "write"}, max_redirects=0)
    return shared_postgres


@pytest.fixture(params=["shared", "guarded"], ids=["sqlite", "postgresql"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def no_plots(page):
    """Loading Plotly takes longer than all else on a page."""
    page.route("**/static/plot.js?*", lambda route: route.fulfill(body="", content_type="text/javascript"))


def at(site, path, **query):
    return f"{site.url}{path}?{urlencode({name.replace('_', '.'): value for name, value in query.items()})}"


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_inner_texts()]


def press(page, name, role="button"):
    with page.expect_navigation():
        page.get_by_role(role, name=name, exact=True).click()


def forgive(page, status):
    """Chromium reports a page's own status in its console."""
    page.errors[:] = [error for error in page.errors if f"status of {status}" not in error]


def test_a_comparison_judges_on_shared_baselines_by_the_numbers_shown_and_lists_the_rest(either, page):
    a, b = (CARD.model_copy(update={"name": name}) for name in ("Card A", "Card B"))
    both = {"cudnn": 10.0, "flash": 16.0}
    for n, of_a, of_b in [
        (1, {"baselines": both}, {"baselines": {"flash": 16.0}, "time_us": 13.0}),
        (2, {"baselines": both, "spread": 0.059}, {"baselines": both, "spread": 0.059, "time_us": 11.25}),
        (3, {"baselines": {"cudnn": 10.0}}, {"baselines": {"flash": 16.0}}),
        (4, {"baselines": both}, None),
        (5, None, {"baselines": both}),
    ]:
        for device, triton, fields in ((a, "3.9.0", of_a), (b, "3.10.0", of_b)):
            if fields:
                either.publish({"n": n}, device=device, triton=triton, **fields)
    page.goto(at(either, "/compare", a_device=a.name, b_device=b.name))
    assert texts(page, "#pairs td:not(.wide):not(:last-child)") == [
        *("1.60× flash 16.0 µs", "1.23× flash 16.0 µs", "-23.1% noise 2.0%", "slower"),
        *("1.00× cudnn 10.0 µs", "0.89× cudnn 10.0 µs", "-11.1% noise 11.8%", "within noise"),
        *("–", "–", "–", "no shared baseline"),
        *("1.00× cudnn 10.0 µs", "–", "–", "only in A"),
        *("–", "1.00× cudnn 10.0 µs", "–", "only in B"),
    ]
    assert "Triton 3.9.0 → 3.10.0 Not counted, as only A raced it: cudnn" in texts(page, "#pairs td.wide")[0]
    assert texts(page, "#side-b dd") == ["4", "Card B", "3.10.0", "published"]
    assert "differ in Triton as well as in device, for 3 problems" in texts(page, "#mixed")[0]
    assert [text for text in texts(page, "[name='a.triton'] option") if text in ("3.10.0", "3.9.0")] == [
        "3.9.0",
        "3.10.0",
    ]
    press(page, "only in A", "link")
    assert [text.split()[1] for text in texts(page, "#pairs td.wide")] == ["n=4"]


@pytest.mark.usefixtures("no_plots")
def test_results_show_what_lookups_give_and_their_lines_fetch_them(either, page):
    def publish(n, config, **fields):
        either.publish({"n": n, "note": "given"}, config=CONFIGS[config], baselines={"vendor": 10.0}, **fields)

    publish(1, 0, time_us=5.0)
    publish(2, 0, time_us=6.0, triton="3.0.0")
    listing = at(either, "/results", problem="marked note=given", sort="time_us", order="asc", y="time_us")
    page.goto(listing)  # What was judged now must be judged again.
    publish(1, 1, time_us=7.0, day=1)
    publish(1, 2, time_us=4.0, day=2, triton="3.0.0")
    publish(3, 0, time_us=8.0)
    job = either.operations.tune("marked", [{"n": 3, "note": "given"}], device=CARD.name)
    script, code = either.pool.next(), either.result({"n": 3}).provenance
    script.steps.put(
        Trial(
            problem=script.task.problem,
            config=CONFIGS[0],
            status="wrong",
            fingerprint=code.fingerprint,
            triton=code.triton,
        )
    )
    script.stop(TaskFailed("nothing passed"))
    either.operations.wait(job.id)

    page.goto(listing)
    assert texts(page, "#results td:nth-child(2)") == ["6.00 µs", "7.00 µs"]
    drawn = json.loads(page.locator("#speed-plot").get_attribute("figure"))["data"][0]
    assert (drawn["y"], drawn["marker"]["symbol"]) == ([7, 6], ["circle", "x"])
    page.goto(listing + "&show=all")
    marks = [
        text.removeprefix("Test Card").removesuffix("published").strip() for text in texts(page, "#results .wide small")
    ]
    assert marks == ["superseded stale", "superseded", "stale", "", "wrong"]

    fetched = []
    for link in page.locator("#results td.wide a").evaluate_all("links => links.map(link => link.href)"):
        page.goto(link)
        lines = page.locator("#fetch pre").all_inner_texts()
        config = (
            lines and httpx.get(shlex.split(lines[1])[1], headers={"Authorization": "Bearer write"}).json()["config"]
        )
        fetched.append((config, bool(lines) and "triton='3.0.0'" in lines[0], texts(page, "h1 .badge")))
    assert fetched == [
        (CONFIGS[2], True, []),
        ([], False, []),
        (CONFIGS[0], False, []),
        (CONFIGS[1], False, ["winner"]),
        ([], False, []),
    ]


@pytest.mark.usefixtures("no_plots")
def test_a_result_that_the_cost_model_overrules_is_left_out_counted_and_marked(either, page):
    card, slow = CARD.model_copy(update={"name": "Card D"}), FAST | {"implementation": "slow", "warps": 1}

    def publish(m, config, **fields):
        measured = {"time_us": m, "baselines": {"vendor": 2.0 * m}, **fields}
        either.publish({"m": m, "n": 800}, config=config, kernel="modelled", device=card, **measured)

    def listed():
        page.goto(at(either, "/results", device=card.name, sort="time_us", order="asc", y="time_us"))
        problems = [{"m": m, "n": 800} for m in (8, 12, 256, 320)]
        answers = [either.operations.best("modelled", each, device=card.name) for each in problems]
        given = [each.problem["m"] for each in answers if each.result and each.result.problem == each.problem]
        assert texts(page, "#results .fields") == [f"m={m} n=800" for m in given]
        return given

    publish(8, slow, fingerprint="older")
    publish(12, slow, triton="3.0.0")  # Today's code was measured, which no estimate overrules.
    publish(12, FAST, fingerprint="older", day=1)
    publish(256, FAST, fingerprint="older")
    assert listed() == [12, 256]
    assert texts(page, "#overruled a") == ["1 result of older kernel code"]
    publish(320, FAST | {"block": 64})  # A neighbour's config may overrule what was given until now.
    assert listed() == [12, 320]

    press(page, "2 results of older kernel code", "link")
    marks = [text.split()[4:-1] for text in texts(page, "#results .wide small")]
    assert marks == [["overruled", "stale"], ["superseded", "stale"], ["stale"], ["overruled", "stale"], []]
    drawn = json.loads(page.locator("#speed-plot").get_attribute("figure"))["data"][0]
    assert drawn["marker"]["symbol"] == ["triangle-down", "x", "triangle-down", "circle"]
    for path in ("/", "/kernels/modelled"):
        page.goto(either.url + path)
        assert texts(page, "#overruled a") == ["2 results of older kernel code"]
        assert texts(page, "#speedups tr:has-text('Card D') [data-label=Problems]") == ["2"]


@pytest.mark.usefixtures("no_plots")
def test_the_filter_takes_what_the_command_line_takes(either, page):
    for m, n in [(14, 7001), (16, 7001), (14336, 7001), (16, 7002)]:
        either.publish({"m": m, "n": n}, config=FAST, kernel="modelled")
    either.publish({"n": 7001, "note": "a, b"})
    for typed, expected in {
        "m=16, n=7001": ["m=16 n=7001"],
        "m=16,n=7002": ["m=16 n=7002"],
        "modelled m = 14, 16 n=7001": ["m=16 n=7001", "m=14 n=7001"],
        "m=16 n=7001,7002 format=bfloat16": ["m=16 n=7002", "m=16 n=7001"],
        "m=14,336 n=7001": ["m=14336 n=7001", "m=14 n=7001"],
        "'note=a, b'": ["n=7001 note=a, b"],
    }.items():
        page.goto(at(either, "/results", problem=typed), wait_until="domcontentloaded")
        assert texts(page, "#results .fields") == expected, typed


def test_on_a_phone_a_loss_shows_beside_an_outlier_and_each_precision_has_its_roof(shared, page):
    card = CARD.model_copy(update={"name": "Card C"})
    for m, ratio, format, tflops in [
        (1, 5.6, "fp8", 1500),
        (2, 1, "bfloat16", 700),
        (4, 0.95, "bfloat16", 600),
        (8, 1.1, "float32", 50),
    ]:
        speeds = {"flops": tflops * 1e7, "bytes_moved": 1e6, "baselines": {"vendor": 10 * ratio}}
        result = shared.result({"m": m, "n": 1, "format": format}, FAST, "modelled", device=card, **speeds)
        result.provenance.ceilings = Ceilings(gigabytes_per_s=3000, tflops=750)
        shared.operations.publish(result)
    page.set_viewport_size({"width": 360, "height": 700})
    visit(page, at(shared, "/results", device=card.name, x="m", y="ratio"))
    assert texts(page, "#losses") == ["1 of 4 is slower than the baseline, the worst at 0.95×."]
    level, loss = (page.locator("#speed-plot .point").nth(number).bounding_box()["y"] for number in (0, 1))
    one = page.locator("#speed-plot .ytick", has_text=re.compile("^1×$")).bounding_box()
    assert loss - level > 50
    assert abs(one["y"] - level) < 8
    roofs = page.locator("#roofline .legendtext").all_text_contents()
    assert [(text.split(":")[0], text.split()[-2]) for text in roofs] == [
        ("bfloat16", "750"),
        ("float32", "50.0"),
        ("fp8", "1,500"),
    ]


@pytest.mark.usefixtures("no_plots")
def test_a_shape_is_shown_across_token_counts_and_its_gaps_are_tuned(shared, page):
    for m in (16, 64):  # Ours takes half of the model's time, and the baseline 1.25 µs a token.
        measured = {"time_us": m, "baselines": {"vendor": 1.25 * m}, "flops": m * 1e7, "bytes_moved": 1e6}
        shared.publish({"m": m, "n": 900}, config=FAST, kernel="modelled", device=OTHER_CARD, **measured)
    page.goto(shared.url + "/tokens")
    press(page, "modelled n=900", "link")
    assert len(texts(page, "#counts tbody tr")) == 23
    page.get_by_label("Weight shape").fill("n=900, m=16,24,32,64,4096")
    press(page, "Show")
    assert texts(page, "#counts td:nth-child(4)") == [
        "1.25× measured",
        "0.94× expected",
        "1.25× expected",
        "1.25× measured",
        "– 1.25× where it was tuned",
    ]
    served = shared.operations.best("modelled", {"m": 16, "n": 900}, device=OTHER_CARD.name).config
    assert texts(page, "#counts td.main")[0] == " ".join(f"{name}={value}" for name, value in served.items())
    press(page, "Tune the 3 gaps")
    job = shared.operations.cancel(int(page.url.rpartition("/")[2]))
    assert (job.device, [(each["m"], each["n"]) for each in job.problems]) == (
        OTHER_CARD.name,
        [(24, 900), (32, 900), (4096, 900)],
    )


@pytest.mark.usefixtures("no_plots")
def test_token_counts_show_an_overruled_run_a_time_for_a_new_shape_and_no_misread_number(shared, page):
    card, slow = CARD.model_copy(update={"name": "Card E"}), FAST | {"implementation": "slow", "warps": 1}
    measured = {"time_us": 32, "baselines": {"vendor": 24}, "fingerprint": "older"}  # Half of the model's time.
    shared.publish({"m": 16, "n": 700, "format": "fp8"}, config=slow, kernel="modelled", device=card, **measured)

    def show(shape):
        page.goto(at(shared, "/tokens", device=card.name, problem=f"modelled {shape}"))
        return texts(page, "#counts td:is(:nth-child(3), :nth-child(4)), #unmeasured, .bad[role=alert]")

    assert show("n=700 format=fp8 m=16,32") == ["≈ 16.0 µs", "1.50× expected 0.75× in an earlier run", "≈ 32.0 µs", "–"]
    notice, *cells = show("n=7000 format=fp8 m=16,32")
    assert (notice.startswith("No run of this shape"), cells) == (True, ["≈ 16.0 µs", "–", "≈ 32.0 µs", "–"])
    assert show("n=7000 m=16,32")[1:] == ["–"] * 4
    for shape, remedy in {"n=7 m=4,096": "write 4096", "n=7 m=8,192": "m=8192", "n=14,336": "n=14336"}.items():
        assert remedy in show(shape)[0]
    forgive(page, 422)


def test_a_job_shows_its_winner_what_its_parameters_do_and_its_settings_and_runs_again(shared, page):
    options = {"trials": 40, "seed": 7, "sampler": "tpe", "only": {"stages": [2, 3]}, "configs": [{"block": 64}]}
    job = shared.operations.tune("modelled", [{"m": 1, "n": 5}], device=CARD.name, **options)
    script, winner = shared.pool.next(), FAST | {"stages": 3}
    for block, stages in [(16, 2), (16, 3), (64, 2), (64, 3)]:
        time_us = (10 if block == 16 else 12) + 0.05 * (stages - 2)
        config = {"block": block, "stages": stages}
        script.steps.put(Trial(problem={}, config={"implementation": "fast", **config}, status="ok", time_us=time_us))
        slow = {"implementation": "slow", **config}
        script.steps.put(Trial(problem={}, config=slow | {"warps": 8}, status="ok", time_us=1.8 * time_us))
        outcome = {"status": "ok", "time_us": 99} if block == 16 else {"status": ("crashed", "timeout")[stages - 2]}
        script.steps.put(Trial(problem={}, config=slow | {"warps": 1}, **outcome))
    shared.finish(script, winner, time_us=9.8, runners_up=[Finalist(config=FAST, time_us=10.1)])
    shared.operations.wait(job.id)

    visit(page, at(shared, f"/jobs/{job.id}", order="fastest"))
    assert texts(page, "#winner p") == ["implementation=fast block=16 stages=3"]
    assert texts(page, "#trials td:nth-child(-n+2)")[:4] == [
        "ok",
        "10.0 µs 10.1 µs in the race",
        "ok winner",
        "10.1 µs 9.80 µs in the race",
    ]
    assert texts(page, "#effects dt, #effects .size") == [
        "implementation",
        "1.80×",
        "block",
        "1.20×",
        "stages",
        "1.01×",
    ]
    assert page.locator("#heat-map :is(.xtitle, .ytitle)").all_text_contents() == ["implementation", "block"]
    assert texts(page, "#settings dd") == ["40 trials", "tpe", "7", "automatic", "2, 3"]
    assert texts(page, ".sample") == []
    press(page, "failed", "link")
    assert texts(page, "#trials .badge") == ["crashed", "timeout"]

    prune_trials(shared.operations.database, datetime.now(UTC) + timedelta(days=1), keep=4)
    visit(page, f"{shared.url}/jobs/{job.id}")
    assert set(texts(page, ".sample")) == {f"A sample of {len(texts(page, '#trials tbody tr'))} of 12 trials."}
    assert texts(page, "#trial-list .sample")

    press(page, "Run again", "link")
    expect(page.locator("#preview li")).to_have_text(["m=1 n=5"])
    press(page, "Submit job")
    shared.pool.next()
    again = shared.operations.cancel(int(page.url.rpartition("/")[2]))
    same = {"problems", "device", "mode", "trials", "seed", "sampler", "only"}
    assert again.model_dump(include=same) == job.model_dump(include=same)
    assert (again.id, again.configs) == (job.id + 1, [{"block": "64"}])


@pytest.mark.usefixtures("no_plots")
def test_a_live_refresh_keeps_the_focus_and_a_choice(shared, page):
    job = shared.operations.tune("marked", [{"n": 1}], device=CARD.name, configs=[{"block": 2}])
    script = shared.pool.next()
    script.steps.put(Trial(problem={}, config={"block": 0}, status="crashed", detail="the first"))
    shared.try_configs(script, CONFIGS[:3] + CONFIGS[4:5] + CONFIGS[8:9])
    page.goto(f"{shared.url}/jobs/{job.id}")
    page.get_by_label("Up").select_option("unroll")
    page.get_by_text("1 config given").click()
    page.get_by_text("the first", exact=True).focus()
    # They push the focused row off the page, and bring a parameter that matters more.
    for number in range(1, 56):
        script.steps.put(Trial(problem={}, config={"new": number, "block": 1}, status="ok", time_us=1.1**number))
    expect(page.locator("#effects dt").first).to_have_text("new")
    expect(page.locator("#trials tbody tr").first).to_contain_text("new=55")
    assert page.evaluate("document.activeElement.textContent") == "the first"
    assert page.get_by_label("Up").input_value() == "unroll"
    assert page.locator("details").evaluate("details => details.open")
    shared.operations.cancel(job.id)


def test_a_kernel_explains_its_parameters(shared, page):
    page.goto(shared.url + "/kernels/marked")
    assert texts(page, ".parameters tbody tr")[0] == f"block 1, 2, 4, 8 Elements for each program {MARKUP}"
    assert texts(page, ".parameters .muted code") == ["program"]


def test_the_form_shows_its_problems_and_asks_about_a_number_with_two_readings(shared, page):
    page.goto(at(shared, "/jobs/new", kernel="modelled", device=OTHER_CARD.name))
    page.get_by_label("m", exact=True).fill("1,16")
    page.get_by_label("n", exact=True).fill("8")
    expect(page.locator("#preview li")).to_have_text(["m=1 n=8", "m=16 n=8"])
    page.get_by_label("n", exact=True).fill("14,336")
    expect(page.locator("#preview")).to_have_text("n: Is 14,336 one number or 2?")
    before = sum(shared.operations.counts().jobs.values())
    press(page, "Submit job")
    forgive(page, 422)
    assert sum(shared.operations.counts().jobs.values()) == before
    page.get_by_label("14 and 336").check()
    expect(page.locator("#preview li")).to_have_count(4)
    page.get_by_label("14336").check()
    press(page, "Submit job")
    job = shared.operations.cancel(int(page.url.rpartition("/")[2]))
    assert [(each["m"], each["n"]) for each in job.problems] == [(1, 14336), (16, 14336)]


def test_typed_values_outlast_another_kernel_and_back_and_an_error_marks_both_its_fields(shared, page):
    def typed():
        return [page.locator(f"[name='{name}']").input_value() for name in values]

    values = {"problem.m": "1, 16", "problem.n": "7", "problem.k": "64", "trials": "5"}
    page.goto(shared.url + "/jobs/new")
    for name, value in values.items():
        page.locator(f"[name='{name}']").fill(value)
    page.get_by_label("epilogue").select_option("swiglu")
    for kernel in ("attention", "matmul"):
        press(page, kernel, "link")
    assert typed() == list(values.values())
    page.get_by_label("Trials").fill("50")
    values["trials"] = "50"
    press(page, "Kernels", "link")
    page.go_back()
    assert typed() == list(values.values())

    press(page, "Submit job")
    forgive(page, 422)
    assert page.locator("[aria-invalid]").evaluate_all("all => all.map(each => each.name)") == [
        "problem.n",
        "problem.epilogue",
    ]
    expect(page.get_by_label("epilogue")).to_have_accessible_description(re.compile("n must be even"))
    press(page, "Kernels", "link")
    page.go_back()
    assert typed() == list(values.values())


def test_an_ended_login_loses_neither_a_form_nor_a_cancel(guarded, page):
    def send_too_late(button):
        page.context.clear_cookies()
        press(page, button)
        assert "nothing was submitted or cancelled" in texts(page, "[role=alert]")[0]
        page.get_by_label("Token").fill("write")
        press(page, "Sign in")

    page.route("**/jobs/new/problems?*", lambda route: route.fulfill(body=""))  # Its refusal would come first.
    page.goto(at(guarded, "/jobs/new", kernel="marked", device=OTHER_CARD.name))
    page.get_by_label("n", exact=True).fill("41, 42")
    send_too_late("Submit job")
    assert page.get_by_label("n", exact=True).input_value() == "41, 42"
    page.route(
        re.compile(r"/jobs/\d+$"), lambda route: route.continue_() if route.request.is_navigation_request() else None
    )
    press(page, "Submit job")
    job_id = int(page.url.rpartition("/")[2])
    send_too_late("Cancel job")
    assert f"Job {job_id} was not cancelled" in texts(page, "[role=alert]")[0]
    press(page, "Cancel job")
    assert guarded.operations.job(job_id).state == "cancelled"
    forgive(page, 401)


def test_back_shows_nothing_after_signing_out(guarded, page):
    page.goto(guarded.url + "/kernels")
    press(page, "Jobs", "link")
    press(page, "Sign out")
    for _ in range(2):
        page.go_back()
        assert texts(page, "h1") == ["Sign in"]
    forgive(page, 401)


def test_the_api_reference_has_every_route_and_record_and_asks_no_other_host(shared, page):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(shared.url + "/docs")
    document = shared.http.get("/openapi.json").json()
    routes = [f"{method.upper()} {path}" for path, operations in document["paths"].items() for method in operations]
    assert texts(page, "section h2") == routes + sorted(document["components"]["schemas"], key=str.lower)
    assert "trials integer or null above 0, at most 100,000" in texts(page, "#JobRequest tr")
    targets = page.locator("main a[href^='#']").evaluate_all(
        "all => all.map(a => !!document.getElementById(a.hash.slice(1)))"
    )
    assert set(targets) == {True}
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert {url.startswith(shared.url + "/") for url in requested} == {True}
