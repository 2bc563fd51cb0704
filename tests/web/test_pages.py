"""The dashboard in Chromium. The `page` fixture fails a test on any error in the console."""

import re
import shlex
import subprocess
import sys
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect
from support.cases.stored import CARD
from support.kernels.marked import MARKUP
from support.services.dashboard import CONFIGS, visit
from support.services.server import Server

expect.set_options(timeout=120_000)
MARKED_PAGES = [
    "/",
    "/jobs",
    "/jobs/1?page=1",
    "/jobs/2",
    "/results?" + urlencode({"kernel": "marked", "device": MARKUP}),
    "/results?" + urlencode({"kernel": f"triton:{MARKUP}"}),
    "/results/1",
    "/tokens",
    "/tokens?" + urlencode({"kernel": "marked", "device": MARKUP, "problem": shlex.quote(f"note={MARKUP}")}),
    "/jobs/1/again",
    "/kernels",
    "/kernels/marked",
    "/jobs/new?kernel=marked",
    "/compare?" + urlencode({"a.device": MARKUP, "b.device": CARD.name}),
]


def test_a_job_goes_from_the_form_to_its_result_and_a_comparison(tmp_path, page):
    with Server(tmp_path, kernels=()) as server:
        page.goto(server.url)
        expect(page.locator("#devices")).to_contain_text("cpu-interpreter")
        _, *first_job = shlex.split(page.locator("pre", has_text="warptune tune").inner_text())

        page.get_by_role("link", name="New job").click()
        for name in "mnk":
            page.get_by_label(name, exact=True).fill("64")
        page.get_by_label("Trials").fill("0")
        page.get_by_role("button", name="Submit job").click()
        expect(page.get_by_label("Trials")).to_have_accessible_description(re.compile("Must be greater than 0"))
        expect(page.get_by_label("Trials")).to_be_focused()
        assert "status of 422" in page.errors.pop()  # Chromium reports the page's own status there.
        page.get_by_label("Trials").fill("2")
        page.keyboard.press("Enter")

        expect(page.locator("#state")).to_have_text("succeeded")
        expect(page.locator("#trials tbody tr")).to_have_count(2)
        page.locator("a.result").click()
        config = server.client.job(1).results[0].config
        expect(page.locator("#config dt")).to_have_text(list(config))
        expect(page.locator("main")).to_contain_text("Correctness only")
        expect(page.locator(".tile")).to_have_text([re.compile(r"Time.*interpreted", re.DOTALL)])

        subprocess.run([sys.executable, "-m", "warptune.cli", *first_job], check=True, capture_output=True)
        page.get_by_role("link", name="Compare").click()
        page.get_by_label("Job").first.fill("1")
        page.get_by_label("Job").last.fill("2")
        page.get_by_role("button", name="Compare").click()
        expect(page.locator("#pairs tbody tr")).to_contain_text(
            [re.compile("m=64 n=64 k=64.*no shared baseline", re.DOTALL)]
        )

        page.get_by_role("link", name="Results").click()
        expect(page.locator("#results tbody tr")).to_have_count(1)
        page.get_by_label("Also what lookups do not give").check()
        page.get_by_role("button", name="Filter").click()
        expect(page.locator("#results tbody tr")).to_contain_text(["correctness only"] * 2)
        speeds = page.locator("#results tbody tr").first.locator(".number:not(.stacked)")
        expect(speeds).to_have_text([re.compile(r"s\s+interpreted"), "–", "–", "–", "–"])
        expect(page.locator("plotly-figure")).to_have_count(0)
    assert "Traceback" not in server.log


def test_a_job_is_followed_live(stocked, page):
    stocked.publish({"n": 501}, baselines={"vendor": 15.0})
    job = stocked.operations.tune("marked", [{"n": 501}], device=CARD.name, trials=32)
    script = stocked.pool.next()
    page.goto(f"{stocked.url}/jobs/{job.id}")
    page.get_by_role("button", name="Cancel job").focus()
    stocked.try_configs(script, CONFIGS[:2])
    expect(page.locator("#progress-plot .legendtext")).to_have_text(
        ["trial", "best so far: 40.0 µs", "baseline: 15.0 µs"]
    )
    expect(page.locator("#search")).to_contain_text("from another run")
    expect(page.locator("#search")).to_contain_text("This needs 8 trials")

    stocked.try_configs(script, CONFIGS[2:])
    expect(page.locator("#trials tbody tr")).to_have_count(32)
    expect(page.get_by_role("button", name="Cancel job")).to_be_focused()
    stocked.finish(script, CONFIGS[3], baselines={"vendor": 14.0})
    expect(page.locator("#state")).to_have_text("succeeded")
    expect(page.locator("#progress-plot .legendtext")).to_have_text(
        ["trial", "best so far: 10.0 µs", "baseline: 14.0 µs", "winner"]
    )
    expect(page.locator("#effects dt").first).to_have_text("block")
    expect(page.get_by_role("button", name="Cancel job")).to_have_count(0)

    watched = page.inner_text("main")
    visit(page, page.url)
    expect(page.locator("main")).to_have_text(watched, use_inner_text=True)
    page.get_by_label("Across").select_option("unroll")
    page.get_by_label("Up").select_option("block")
    page.get_by_role("button", name="Draw").click()
    expect(page.locator("#heat-map .xtitle")).to_have_text("unroll")
    expect(page.locator("#heat-map .heatmap-label")).to_have_text(
        [f"{10 * b}.0" for b in (1, 2, 4, 8) for _ in range(4)]
    )


def test_a_job_is_cancelled_from_its_page(stocked, page):
    job = stocked.operations.tune("marked", [{"n": 502}], device=CARD.name)
    stocked.pool.next()
    page.goto(f"{stocked.url}/jobs/{job.id}")
    page.get_by_role("button", name="Cancel job").click()
    expect(page.locator("#state")).to_have_text("cancelled")
    assert stocked.operations.job(job.id).state == "cancelled"


def test_a_failed_trial_shows_its_cause_and_command(stocked, page):
    page.goto(f"{stocked.url}/jobs/1")
    page.get_by_role("link", name="wrong").click()
    expect(page.locator("#trials .badge")).to_have_text(["wrong"])
    expect(page.locator("#trials pre")).to_have_text([MARKUP, f"launch {MARKUP}"])


def test_results_are_filtered_sorted_and_paged(site, page):
    for n in range(1, 54):
        metrics = {"flops": 1.4e11, "bytes_moved": 1e8, "baselines": {"slow": 400.0, "cublas": 210.0}}
        site.publish({"n": n}, time_us=193.0 + n, default_time_us=300.0, **metrics)
    rows = page.locator("#results tbody tr")
    page.goto(site.url + "/results")
    page.get_by_label("Device").select_option(CARD.name)
    page.get_by_role("button", name="Filter").click()
    page.get_by_role("link", name="Against baseline").click()
    expect(rows).to_have_count(50)
    page.get_by_role("link", name="Next").click()
    expect(rows).to_contain_text(["n=51", "n=52", "n=53"])
    page.get_by_label("Problem").fill("n=7")
    page.keyboard.press("Enter")
    shown = ["200 µs", "700", "500", "1.05× cublas 210 µs", "1.50×", "2026-01-01 00:00 UTC"]
    expect(rows.locator(".number")).to_have_text(shown)
    page.locator("#roofline .point").click(force=True)
    expect(page).to_have_url(f"{site.url}/results/7")


def test_every_page_shows_markup_as_text_fits_a_phone_and_asks_no_other_host(stocked, page):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.set_viewport_size({"width": 360, "height": 700})
    for path in MARKED_PAGES:
        visit(page, stocked.url + path)
        assert MARKUP in page.text_content("main"), path
        assert page.locator("main img, main b, main tspan[style*=bold]").count() == 0, path
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
    assert {url.startswith((stocked.url + "/", "data:")) for url in requested} == {True}


def test_a_figure_shows_markup_as_text_and_follows_the_theme(stocked, page):
    visit(page, stocked.url + "/jobs/1?" + urlencode({"x": MARKUP}))
    expect(page.locator("#heat-map .xtitle")).to_have_text(MARKUP)
    expect(page.locator("#heat-map .xtick")).to_have_text([MARKUP, "plain"])
    for scheme, colour in (("light", "rgb(255, 255, 255)"), ("dark", "rgb(23, 27, 35)")):
        page.emulate_media(color_scheme=scheme)
        for surface in ("figure.card", "#heat-map svg"):
            expect(page.locator(surface).first).to_have_css("background-color", colour)


@pytest.mark.parametrize("path", ["/results?device=no", "/jobs?state=", "/compare?a.device=no", "/"])
def test_markup_in_an_error_shows_as_text(stocked, page, path):
    assert page.goto(stocked.url + path + "<b>bold</b>").status in (404, 422)
    expect(page.locator(":is([role=alert], .reason)").first).to_contain_text("<b>bold</b>")
    assert page.locator("main b").count() == 0
    page.errors[:] = [error for error in page.errors if "status of 4" not in error]
