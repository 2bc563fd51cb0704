"""The dashboard in Chromium. The `page` fixture fails a test on any error in the console."""

import re
import shlex
import subprocess
import sys

import pytest
from playwright.sync_api import expect
from support.samples import foreign_result
from support.server import Server

MARKUP = """<img src=x onerror="alert(1)"><b>bold</b>"""
SLOW = 120_000


@pytest.fixture(scope="module")
def failures(server):
    only = {"behaviour": ["good", "raise", "write_half"]}
    return server.client.wait(server.client.tune("hostile", [{"n": 501}], only=only).id)


def check_that_markup_is_text(page):
    expect(page.locator("main")).to_contain_text(MARKUP)
    assert page.locator("main img, main b").count() == 0


def test_a_new_service_shows_a_first_job_that_works(tmp_path, page):
    with Server(tmp_path, kernels=()) as server:
        page.goto(server.url + "/results")
        page.get_by_role("link", name="Submit a job").click()
        expect(page.locator("#devices")).to_contain_text("cpu-interpreter", timeout=SLOW)
        _, *arguments = shlex.split(page.locator("pre", has_text="warptune tune").inner_text())
        subprocess.run([sys.executable, "-m", "warptune.cli", *arguments], check=True, capture_output=True)
        expect(page.locator("#jobs .badge.succeeded")).to_be_visible(timeout=SLOW)
        page.get_by_role("link", name="#1 tune matmul").click()
        expect(page.locator("#results")).to_contain_text("m=64 n=64 k=64")


def test_a_job_is_watched_to_its_end(server, page):
    blocker = server.client.tune("paced", [{"n": 502, "pause_ms": 2000}])
    job = server.client.tune("paced", [{"n": 503}], trials=6)
    page.goto(f"{server.url}/jobs/{job.id}")
    expect(page.locator("#state")).to_have_text("queued")
    server.client.cancel(blocker.id)
    expect(page.locator("#state")).to_have_text("succeeded", timeout=SLOW)
    expect(page.locator("#trials tbody tr")).to_have_count(6)
    expect(page.get_by_role("button", name="Cancel job")).to_have_count(0)
    watched = page.inner_html("main")
    page.reload()
    assert page.inner_html("main") == watched


def test_a_job_is_cancelled_from_its_page(server, page):
    job = server.client.tune("paced", [{"n": 504, "pause_ms": 2000}])
    page.goto(f"{server.url}/jobs/{job.id}")
    page.get_by_role("button", name="Cancel job").click()
    expect(page.locator("#state")).to_have_text("cancelled")
    assert server.client.job(job.id).state == "cancelled"


def test_a_failed_trial_shows_its_cause_and_command(server, page, failures):
    page.goto(f"{server.url}/jobs/{failures.id}")
    failed = [trial for trial in server.client.trials(failures.id) if trial.status != "ok"]
    assert len(failed) == 2
    expect(page.locator("#trials .detail")).to_have_text([trial.detail for trial in failed])
    expect(page.locator("#trials .command")).to_have_text([trial.command for trial in failed])
    page.get_by_role("link", name="wrong").click()
    expect(page.locator("#trials .badge")).to_have_text(["wrong"])


def test_an_interpreter_result_claims_no_speed(server, page, failures):
    page.goto(server.url + "/results?kernel=hostile&problem=n%3D501")
    expect(page.locator("#results tbody tr")).to_contain_text(["correctness only"])
    expect(page.locator("#results td.number")).to_have_text([re.compile(r"s\s+interpreted"), "–", "–", "–"])


def test_results_are_filtered_and_paged(server, page):
    figures = {"time_us": 200.0, "flops": 1.4e11, "bytes_moved": 1e8, "baselines": {"slow": 400.0, "cublas": 210.0}}
    for size in range(53):
        server.client.publish(foreign_result("Card of many results", size=size, **figures))
    rows = page.locator("#results tbody tr")
    page.goto(server.url + "/results")
    page.get_by_label("Device").select_option("Card of many results")
    page.get_by_role("button", name="Filter").click()
    expect(rows).to_have_count(50)
    page.get_by_role("link", name="Older").click()
    expect(rows).to_have_count(3)
    page.get_by_label("Problem").fill("size=7")
    page.keyboard.press("Enter")
    expect(rows).to_contain_text(["size=7"])
    expect(rows.locator(".number")).to_have_text(["200 µs", "700", "500", "1.05× cublas 210 µs"])


def test_markup_in_names_shows_as_text(server, page):
    names = {"kernel": f"triton:{MARKUP}", "config": {MARKUP: MARKUP}, "baselines": {MARKUP: 1.0}}
    server.client.publish(foreign_result(MARKUP, **names))
    page.goto(server.url)
    check_that_markup_is_text(page)
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator("#results tbody tr")).to_have_count(1)
    check_that_markup_is_text(page)


@pytest.mark.parametrize("path", ["/results?device=no", "/results?winners=", "/jobs?state=", "/"])
def test_markup_in_an_error_shows_as_text(server, page, path):
    assert page.goto(server.url + path + MARKUP).status in (404, 422)
    expect(page.get_by_role("alert")).to_contain_text(MARKUP)
    check_that_markup_is_text(page)
    # Chromium reports the page's own status there.
    page.errors[:] = [error for error in page.errors if "status of 4" not in error]


def test_pages_fit_a_phone_and_ask_no_other_host(server, page, failures):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    for width in (360, 1000):
        page.set_viewport_size({"width": width, "height": 700})
        for path in ("/", "/jobs", "/results", f"/jobs/{failures.id}"):
            page.goto(server.url + path)
            assert page.evaluate("document.documentElement.scrollWidth") <= width, path
    assert {url.startswith(server.url + "/") for url in requested} == {True}


def test_a_sweep_of_many_problems_keeps_its_page_short(server, page):
    job = server.client.tune("paced", [{"n": n, "pause_ms": 2000} for n in range(1000, 1250)])
    server.client.cancel(job.id)
    page.goto(f"{server.url}/jobs/{job.id}")
    expect(page.locator("#problems tbody tr")).to_have_count(200)
    expect(page.locator("main")).to_contain_text(f"And 50 more: warptune jobs {job.id} lists them all")
