"""`Client` against a real service."""

import inspect
import socket
import subprocess
import sys
import typing

import numpy as np
import pytest
import torch
from support.cases.samples import foreign_result

import warptune
from warptune import Client, InvalidInput, NotFound, Unavailable
from warptune.records import Record


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture(scope="module")
def tuned(server):
    return server.client.wait(server.client.tune("paced", [{"n": 301}], trials=4, seed=5).id)


def test_importing_it_loads_nothing_heavy():
    probe = "import sys, warptune; print(*{'torch', 'triton', 'fastapi', 'sqlalchemy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True).strip() == ""


def test_every_record_that_it_takes_or_gives_is_public():
    methods = [method for name, method in inspect.getmembers(Client, inspect.isfunction) if not name.startswith("_")]
    pending, names = [kind for method in methods for kind in typing.get_type_hints(method).values()], set()
    while pending:
        pending += typing.get_args(kind := pending.pop())
        if isinstance(kind, type) and issubclass(kind, Record):
            names.add(kind.__name__)
            pending += (field.annotation for field in kind.model_fields.values())
    assert {"Job", "Compared"} <= names <= set(warptune.__all__)


def test_a_job_is_found_again(client, tuned):
    assert (tuned.state, tuned.trials, tuned.seed) == ("succeeded", 4, 5)
    assert client.job(tuned.id) == tuned
    assert tuned in client.jobs(state="succeeded", kernel="paced")
    assert tuned not in client.jobs(state="failed")
    assert len(list(client.trials(tuned.id, status="ok"))) == 4
    assert list(client.trials(tuned.id, status="wrong")) == []


def test_the_winner_is_looked_up_and_listed(client, tuned):
    answer = client.best("paced", {"n": 301})
    assert (answer.match, answer.result) == ("exact", tuned.results[0])
    assert client.best("paced", {"n": 302}, device="cpu-interpreter").match == "nearest"
    assert client.best("paced", {"n": 301}, fingerprints=[answer.result.provenance.fingerprint, "ab"]).match == "exact"
    assert client.best("paced", {"n": 301}, triton="0.1.0").match == "stale"
    assert list(client.results(kernel="paced", problem={"n": 301}, winners=True)) == tuned.results


def test_a_bench_changes_no_winner(client, tuned):
    other = next(trial.config for trial in client.trials(tuned.id) if trial.config != tuned.results[0].config)
    bench = client.wait(client.bench("paced", [{"n": 301}], configs=[other]).id)
    assert [(result.source, result.config) for result in bench.results] == [("bench", other)]
    assert client.best("paced", {"n": 301}).result == tuned.results[0]


def test_a_long_list_is_read_page_by_page(client, monkeypatch):
    monkeypatch.setattr(Client._items, "__defaults__", (2,))
    for size in range(5):
        client.publish(foreign_result("Card of five results", size=size), imported=True)
    found = client.results(device="Card of five results")
    assert [(result.problem["size"], result.source) for result in found] == [(4 - n, "imported") for n in range(5)]


def test_an_opaque_problem_is_found_as_it_was_published(client):
    problem = {"size": 64, "text": "64", "flag": True, "mask": None, "device": "cuda"}
    published = client.publish(foreign_result("Card of typed fields", problem=problem)).result
    assert client.best(published.kernel, problem, device=published.device).result == published
    assert client.best(published.kernel, problem | {"size": "64"}, device=published.device).match == "default"


def test_it_takes_the_values_that_a_program_has_at_hand(client):
    problem = {"m": np.int64(16), "n": 16, "k": 16, "dtype": torch.float16}
    job = client.cancel(client.tune("matmul", [problem], only={"block_m": np.array([16, 32])}).id)
    assert (job.problems[0]["m"], job.problems[0]["dtype"], job.only) == (16, "float16", {"block_m": [16, 32]})
    assert client.best("matmul", problem).problem == job.problems[0]
    with pytest.raises(InvalidInput, match="no form in JSON"):
        client.best("matmul", problem | {"m": object()})


def test_kernels_and_devices(client):
    assert {"matmul", "hostile", "paced"} <= {kernel.name for kernel in client.kernels()}
    matmul = client.kernel("matmul")
    assert matmul.problem_schema["required"] == ["m", "n", "k"]
    assert matmul.spaces
    assert any("@triton.jit" in text for text in matmul.source.values())
    assert [(device.name, device.workers) for device in client.devices() if device.workers] == [("cpu-interpreter", 1)]


def test_wait_gives_up_after_its_timeout(client):
    job = client.tune("paced", [{"n": 303, "pause_ms": 2000}])
    with pytest.raises(TimeoutError, match=f"job {job.id} is still"):
        client.wait(job.id, timeout=0.1)
    assert client.cancel(job.id).state == "cancelled"


def test_errors_keep_their_kind_and_field(client):
    with pytest.raises(NotFound, match="Did you mean 'matmul'"):
        client.kernel("matmull")
    with pytest.raises(InvalidInput) as refusal:
        client.tune("paced", [{"n": 0}])
    assert refusal.value.field == "problems[0].n"
    with pytest.raises(InvalidInput):
        client.tune("paced", [{"n": 1}], seconds=float("nan"))


def test_a_service_that_is_not_there():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with Client(url) as client, pytest.raises(Unavailable, match="warptune serve"):
            client.devices()
    with pytest.raises(InvalidInput, match="http://"):
        Client("127.0.0.1:8000")
