"""The dashboard's login."""

import time

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.services.team import JOB, READ, WRITE, bearer, job_states

from warptune.service.api.credentials import COOKIE, LOGIN_S, Credentials
from warptune.service.settings import Settings

CREDENTIALS = Credentials(Settings(token=WRITE, read_token=READ))


def sign_in(server, token, headers=None, **form):
    return httpx.post(server.url + "/login", data={"token": token, **form}, headers=headers)


def test_a_browser_signs_in_lands_where_it_was_going_and_signs_out(guarded, browser):
    address = guarded.url + "/results?device=Test%20Card"
    with browser.new_context() as context:
        page = context.new_page()
        assert page.goto(address).status == 401
        assert page.evaluate("[...document.styleSheets].every(sheet => sheet.cssRules.length)")
        for token, heading in (("wrong", "Sign in"), (READ, "Results")):
            page.get_by_label("Token").fill(token)
            with page.expect_navigation():
                page.keyboard.press("Enter")
            assert page.inner_text("h1") == heading
            assert page.get_by_role("alert").count() == (token == "wrong")
        assert page.url == address
        assert page.evaluate("document.cookie") == ""
        with page.expect_navigation():
            page.get_by_role("button", name="Sign out").click()
        assert page.goto(address).status == 401


def test_a_login_from_one_replica_submits_and_cancels_on_another(replicas, browser):
    first, second = replicas
    with browser.new_context() as context:
        context.request.post(first.url + "/login", form={"token": WRITE})
        page = context.new_page()
        page.goto(second.url + "/jobs/new?kernel=tiny&problem.n=64&device=Test+Card")
        for button, state in (("Submit job", "queued"), ("Cancel job", "cancelled")):
            with page.expect_navigation():
                page.get_by_role("button", name=button).click()
            assert job_states(first)[int(page.url.rpartition("/")[2])] == state


@pytest.mark.parametrize(("token", "write_status"), [(WRITE, 200), (READ, 403)])
def test_a_login_holds_on_every_replica_with_its_tokens_rights(replicas, token, write_status):
    first, second = replicas
    job_id = first.http.post("/v1/jobs", json=JOB, headers=bearer(WRITE)).json()["id"]
    with httpx.Client(base_url=second.url, cookies=sign_in(first, token).cookies, timeout=120) as signed_in:
        assert token not in signed_in.cookies[COOKIE]
        with signed_in.stream("GET", f"/v1/jobs/{job_id}/events") as events:
            assert next(events.iter_lines()) == "event: job"
        assert signed_in.post(f"/jobs/{job_id}/cancel", follow_redirects=True).status_code == write_status
        assert signed_in.get("/v1/jobs", headers=bearer("wrong")).status_code == 401
        assert signed_in.post("/logout").status_code == 303
        assert signed_in.get("/v1/jobs").status_code == 401


def test_a_login_over_https_is_never_sent_in_the_clear(guarded):
    behind_proxy = {"Origin": "https://localhost", "Sec-Fetch-Site": "same-origin"}
    assert "Secure" in sign_in(guarded, READ, behind_proxy).headers["set-cookie"]
    assert "Secure" not in sign_in(guarded, READ).headers["set-cookie"]


@pytest.mark.parametrize("target", ["//localhost:1", "/\\localhost:1", "/\t/localhost:1", "http://localhost:1", "/\n"])
def test_a_login_leads_to_no_other_site(guarded, target):
    assert sign_in(guarded, READ, next=target).headers["location"] == "/"


@pytest.mark.parametrize(("body", "status"), [(b"", 401), (b"token=%ff\xff", 401), (b"a=1&" * 9, 400)])
def test_a_bad_form_gets_no_cookie(guarded, body, status):
    response = guarded.http.post("/login", content=body)
    assert (response.status_code, response.headers.get("set-cookie")) == (status, None)


def test_with_no_token_there_is_nothing_to_sign_in_to(server):
    for response in (server.http.get("/login?next=/jobs"), sign_in(server, "", next="/jobs")):
        assert (response.headers["location"], response.headers.get("set-cookie")) == ("/jobs", None)


def test_a_login_ends_with_its_time_or_its_token(monkeypatch):
    cookie = CREDENTIALS.new_cookie("write")
    assert Credentials(Settings(token=WRITE)).access_of_cookie(cookie) == "write"
    assert Credentials(Settings(token="new", read_token=READ)).access_of_cookie(cookie) is None
    assert CREDENTIALS.access_of_token(cookie.encode()) is None
    later = time.time() + LOGIN_S + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert CREDENTIALS.access_of_cookie(cookie) is None


@given(at=st.integers(0, 75), dropped=st.integers(0, 75), added=st.text(max_size=3))
def test_a_changed_cookie_is_void(at, dropped, added):
    cookie = CREDENTIALS.new_cookie("read")
    changed = cookie[:at] + added + cookie[at + dropped :]
    assert CREDENTIALS.access_of_cookie(changed) == ("read" if changed == cookie else None)
