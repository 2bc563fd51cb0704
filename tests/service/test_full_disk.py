"""A real lack of room: a small file system where one may be mounted, and a limit on the size of files."""

import resource
import subprocess
from contextlib import contextmanager, suppress

import pytest
from support.cases.stored import eventually, result_for
from support.services.command import Command
from support.services.scripted_pool import scripted
from support.services.threaded_api import api_of

ONE = {"block": 1, "unroll": 1}


@contextmanager
def filled(folder):
    with suppress(OSError), (folder / "ballast").open("wb", buffering=0) as ballast:
        while True:
            ballast.write(bytes(4096))
    try:
        yield
    finally:
        (folder / "ballast").unlink()


@contextmanager
def limited(folder):
    """For this process and its children. A write goes to the log first, which may now not grow."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((folder / "a.db-wal").stat().st_size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture(params=["a file system if permitted", "a limit"])
def disk(request, tmp_path):
    (folder := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", folder]
    if request.param == "a limit" or subprocess.run(mount, capture_output=True).returncode:
        yield folder, limited
    else:
        yield folder, filled
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_fails_writes_clearly_and_loses_nothing(disk, tmp_path):
    folder, full = disk
    url, request = f"sqlite:///{folder}/a.db", {"kernel": "tiny", "problems": [{"n": 8}]}
    with scripted(url) as (operations, pool), api_of(operations) as http:
        running, queued = (http.post("/v1/jobs", json=request).raise_for_status().json()["id"] for _ in range(2))
        script = pool.next()
        script.trial(8)
        eventually(lambda: list(operations.trials(running)) and operations.devices()[0].busy)
        published = result_for({"n": 2}, ONE).model_dump(mode="json")
        writes = [("/v1/jobs", request), ("/v1/results", published), (f"/v1/jobs/{queued}/cancel", None)]

        with full(folder):
            for path, body in writes:
                reply = http.post(path, json=body)
                assert (reply.status_code, reply.headers["content-type"]) == (503, "application/problem+json")
                assert " is full" in reply.json()["detail"]
            assert " is full" in Command(tmp_path, f"--db={url}")("cancel", queued, status=1).stderr
            script.trial(4)
            script.finish(2)
            eventually(lambda: " is full" in (http.get(f"/v1/jobs/{running}").json()["waiting"] or ""))
            assert http.get("/v1/configs/tiny?n=8").json()["match"] == "default"

        pool.next().finish(1)
        jobs = [operations.wait(job, 60) for job in (running, queued)]
        assert [job.state for job in jobs] == ["succeeded"] * 2
        assert [trial.config["block"] for trial in operations.trials(running)] == [8, 4, 2]
        assert (len(list(operations.jobs())), len(list(operations.results()))) == (2, 2)
        assert [http.post(path, json=body).status_code for path, body in writes] == [202, 201, 200]
        with operations.database.read() as connection:
            assert connection.exec_driver_sql("PRAGMA integrity_check").all() == [("ok",)]
            assert connection.exec_driver_sql("PRAGMA foreign_key_check").all() == []
