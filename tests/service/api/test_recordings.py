"""Who may send code, and what becomes of it."""

import random
from datetime import UTC, datetime

import pytest
from support.cases.finished_jobs import run_job
from support.cases.recordings import repacked, sample_call
from support.cases.stored import CARD
from support.services.dashboard import dashboard
from support.services.scripted_pool import scripted
from support.services.team import CODE, READ, WRITE, bearer

from warptune import InvalidInput, NotFound, Unauthorized
from warptune.db.recorded_calls import prune_calls
from warptune.records import RecordedJobRequest
from warptune.service.operations import Operations
from warptune.service.settings import load_settings

PATHS = "/v1/recordings/calls", "/v1/recordings/jobs"


def with_code(token):
    return {"Warptune-Code-Token": token}


@pytest.fixture(scope="module")
def accepting(tmp_path_factory):
    url = f"sqlite:///{tmp_path_factory.mktemp('code')}/a.db"
    with dashboard(url, token=WRITE, read_token=READ, code_token=CODE) as running:
        running.operations.catalog.accepts_code = True
        yield running


@pytest.mark.parametrize("path", PATHS)
def test_a_service_without_the_flag_says_how_to_turn_it_on(guarded, path):
    response = guarded.http.post(path, headers=bearer(WRITE) | with_code(CODE), content=sample_call())
    assert response.status_code == 403
    assert "serve --accept-code` with WARPTUNE_CODE_TOKEN" in response.json()["detail"]


@pytest.mark.parametrize("path", PATHS)
def test_code_needs_both_its_own_token_and_the_right_to_write(accepting, path):
    refused = [bearer(WRITE), bearer(WRITE) | with_code(WRITE), bearer(READ) | with_code(CODE)]
    statuses = [
        accepting.http.post(path, headers=each).status_code for each in (*refused, with_code(CODE), bearer(CODE))
    ]
    assert statuses == [403, 403, 403, 401, 401]


def test_an_ordinary_job_cannot_name_a_stored_call(accepting):
    stored = accepting.http.post(PATHS[0], headers=bearer(WRITE) | with_code(CODE), content=sample_call()).json()
    job = {"kernel": stored["kernel"], "problems": [stored["problem"]]}
    assert accepting.http.post("/v1/jobs", headers=bearer(WRITE), json=job).status_code == 404
    response = accepting.http.post("/v1/jobs", headers=bearer(WRITE), json=job | {"calls": [stored["digest"]]})
    assert (response.status_code, response.json()["field"]) == (422, "calls")


def test_a_damaged_call_is_never_a_server_error(accepting):
    chance, statuses = random.Random(0), set()
    for turn in range(80):
        archive = bytearray(sample_call()[: chance.randrange(2000) if turn % 10 == 0 else None])
        for _ in range(3 * bool(archive)):
            archive[chance.randrange(len(archive))] = chance.randrange(256)
        response = accepting.http.post(PATHS[0], headers=bearer(WRITE) | with_code(CODE), content=bytes(archive))
        statuses.add(response.status_code)
    assert statuses == {200, 422}  # The service reads only the header.


@pytest.mark.parametrize(("code_token", "message"), [("", "needs a token of its own"), (WRITE, "must differ")])
def test_the_flag_needs_a_token_of_its_own(monkeypatch, code_token, message):
    monkeypatch.setenv("WARPTUNE_TOKEN", WRITE)
    monkeypatch.setenv("WARPTUNE_CODE_TOKEN", code_token)
    assert load_settings().code_token is None
    with pytest.raises(InvalidInput, match=message):
        load_settings(accept_code=True)


def test_a_call_is_kept_for_its_job_and_only_a_scheduler_that_accepts_code_runs_it(database_url):
    with Operations(database_url) as replica:
        run_job(replica.database, 8, 1)
        with pytest.raises(Unauthorized, match="--accept-code"):
            replica.store_call(sample_call())
        replica.catalog.accepts_code = True
        calls = [replica.store_call(each).digest for each in (sample_call(), repacked(sample_call(), triton="9"))]
        with pytest.raises(InvalidInput, match="each for another key"):
            replica.tune_calls(RecordedJobRequest(calls=calls, device=CARD.name))
        job = replica.tune_calls(request := RecordedJobRequest(calls=calls[:1], device=CARD.name))
        assert prune_calls(replica.database, datetime.now(UTC)) == 1
        with scripted(database_url, [CARD]):
            assert "has no --accept-code" in replica.wait(job.id, timeout=120).error
        assert prune_calls(replica.database, datetime.now(UTC)) == 1
        with pytest.raises(NotFound, match="Send it first"):
            replica.tune_calls(request)
