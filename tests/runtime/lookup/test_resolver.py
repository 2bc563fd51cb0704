"""Where the ops' configs come from."""

import gzip
import json
import math
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import triton
from hypothesis import given
from hypothesis import strategies as st
from support.cases.stored import CARD, eventually, result_for
from support.services.threaded_api import api_of

from warptune import Answer, InvalidInput, WarptuneError
from warptune._shipped import JobFiles, shipped_jobs
from warptune.db.finished_jobs import RecordedJob
from warptune.db.shipped import write_job
from warptune.kernels.core.fingerprint import fingerprint
from warptune.kernels.core.problems import distance, parse_problem, problem_fields
from warptune.kernels.core.space import Space
from warptune.kernels.core.targets import nominal_device
from warptune.kernels.lookup.query import Query
from warptune.kernels.lookup.rank import MAX_DISTANCE
from warptune.runtime import (
    attention,
    grouped_matmul,
    load_snapshot,
    matmul,
    save_snapshot,
    scaled_matmul,
    warmup,
)
from warptune.runtime.lookup import misses, resolver, sources
from warptune.service.operations import Operations
from warptune.service.operations.catalog import keyed

SIZES = {"m": 16, "n": 4096, "k": 4096}


def restart():
    resolver._in_use.clear()
    sources._service.cache_clear()
    sources._local_database.cache_clear()


@pytest.fixture(autouse=True)
def process(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("WARPTUNE_DB", f"sqlite:///{tmp_path}/local.db")
    monkeypatch.setenv("WARPTUNE_TIMEOUT", "60")
    restart()
    yield
    restart()


def tuned(mark, **fields):
    """A fresh result, told from the others by its `group_m`."""
    kernel = resolver.registry().get("matmul")
    problem = parse_problem(kernel, SIZES | fields)
    config = Space(kernel, problem, CARD).complete({"implementation": "portable", "group_m": mark})
    version = {"triton": triton.__version__, "fingerprint": fingerprint(kernel, problem, config)}
    return result_for(problem_fields(problem), config, kernel="matmul", **version)


def answer(**fields):
    found = resolver.configs().answer(resolver.registry().get("matmul"), SIZES | fields, CARD)[1]
    return found.match, found.result and found.config["group_m"]


def store_locally(*results):
    with Operations(None) as operations:
        operations.publish_all(results)


@pytest.fixture
def ship(tmp_path, monkeypatch):
    def write(*results):
        kernel, when = resolver.registry().get("matmul"), results[0].provenance.measured_at
        tasks = [{"problem": keyed(kernel, parse_problem(kernel, each.problem)), "trials": []} for each in results]
        write_job(tmp_path, "card", RecordedJob(options={}, started_at=when, finished_at=when, tasks=tasks), results)
        monkeypatch.setenv("WARPTUNE_SHIPPED", str(tmp_path))
        return JobFiles.named(tmp_path, "card")

    return write


@contextmanager
def service(tmp_path, monkeypatch, *results):
    with Operations(f"sqlite:///{tmp_path}/service.db") as operations, api_of(operations) as http:
        operations.publish_all(results)
        monkeypatch.setenv("WARPTUNE_SERVER", str(http.base_url))
        yield operations


def test_with_nothing_stored_the_default_runs_and_no_database_is_made(tmp_path):
    assert answer() == ("default", None)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.usefixtures("no_estimates")
def test_the_service_comes_first_then_the_local_database_then_the_package(tmp_path, monkeypatch, ship):
    store_locally(tuned(8), tuned(8, m=20))
    with service(tmp_path, monkeypatch, tuned(4)) as operations:
        ship(tuned(16), tuned(16, m=20), tuned(16, m=24))
        assert [answer(m=m) for m in (16, 20, 24)] == [("exact", 4), ("exact", 8), ("exact", 16)]
        operations.publish(tuned(32, m=12))
        assert answer(m=12) == ("nearest", 4), "the service is asked once"
    restart()
    assert answer() == ("exact", 4), "what it said is kept for when it is down"


def test_a_shipped_result_loses_a_tie_even_when_the_service_gives_it(tmp_path, monkeypatch, ship):
    store_locally(tuned(8))
    ship(tuned(4), tuned(4, m=64))
    with service(tmp_path, monkeypatch):
        monkeypatch.setenv("WARPTUNE_SHIPPED", "none")
        assert [answer(), answer(m=64)] == [("exact", 8), ("exact", 4)]


def test_the_ops_and_the_database_take_the_same_shipped_files(tmp_path, monkeypatch, ship):
    files = ship(tuned(4))
    (tmp_path / "._card.jsonl.gz").touch()
    assert answer() == ("exact", 4)
    assert resolver.configs().answers()[0].result.source == "shipped"
    monkeypatch.setenv("WARPTUNE_SHIPPED", "None")
    restart()
    assert answer() == ("default", None)
    files.job.unlink()
    for chosen, message in [(tmp_path, r"card\.job\.gz is missing"), (files.results, "must be a folder")]:
        monkeypatch.setenv("WARPTUNE_SHIPPED", str(chosen))
        restart()
        for read in (answer, store_locally):
            with pytest.raises(InvalidInput, match=message):
                read()


@pytest.mark.usefixtures("no_estimates")
def test_a_winner_answers_within_one_doubling_and_where_it_is_legal(ship):
    ship(tuned(4), tuned(8, m=1024).model_copy(update={"config": {"implementation": "gone"}}))
    assert [answer(m=m)[0] for m in (8, 32, 33, 1024, 8192)] == ["nearest", "nearest", "default", "default", "default"]
    assert answer(dtype="float16") == ("default", None)


def every_answer(operations, http, fields, device):
    """The op's, the command's with no server, and the API's."""
    op = resolver.configs().answer(resolver.registry().get("matmul"), fields, device)[1]
    served = Answer.model_validate(http.get("/v1/configs/matmul", params={**fields, "device": device.name}).json())
    answers = op, operations.best("matmul", fields, device=device.name), served
    return [(each.match, each.config, each.result and each.result.problem) for each in answers]


@pytest.mark.parametrize("by_estimate", [False, True])
def test_the_ops_the_command_and_the_api_agree_on_the_shipped_results(tmp_path, monkeypatch, request, by_estimate):
    if not by_estimate:
        request.getfixturevalue("no_estimates")
    monkeypatch.delenv("WARPTUNE_SHIPPED", raising=False)
    shipped = [result for files in shipped_jobs() for result in files.read_results() if result.kernel == "matmul"]
    device, configs = shipped[0].provenance.device, {}
    with Operations(f"sqlite:///{tmp_path}/service.db") as operations, api_of(operations) as http:
        for m in (1, 4, 8, 16, 33, 100, 700, 4096, 50_000):
            op, command, api = every_answer(operations, http, SIZES | {"m": m}, device)
            assert op == command == api
            configs[m] = op[2]
    assert by_estimate or configs[16] is not None
    assert configs[50_000] is None


@pytest.mark.usefixtures("no_estimates")
def test_a_fresh_result_that_is_too_far_does_not_hide_a_stale_one_nearby(tmp_path):
    near = tuned(4, m=20)
    near.provenance.triton = "3.5.0"
    with Operations(None) as operations, api_of(operations) as http:
        operations.publish_all([near, tuned(8, m=512)])
        assert every_answer(operations, http, SIZES, CARD) == [("stale", near.config, near.problem)] * 3


@pytest.mark.parametrize(
    "content",
    [b"plain text", gzip.compress(b"{}\n"), gzip.compress(b"{}\n" * 99)[:-9]],
    ids=["not gzip", "no result", "cut short"],  # Gzip's bytes hold the time, and xdist needs equal names.
)
def test_a_broken_file_of_results_is_named(content, ship):
    ship(tuned(4)).results.write_bytes(content)
    with pytest.raises(InvalidInput, match=r"card\.jsonl\.gz"):
        answer()


def test_a_silent_service_costs_one_timeout(monkeypatch, caplog):
    store_locally(tuned(8))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("WARPTUNE_SERVER", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("WARPTUNE_TIMEOUT", "0.2")
        monkeypatch.setenv("WARPTUNE_TUNE_MISSES", "1")
        assert [answer(), answer(m=999)] == [("exact", 8), ("default", None)]
        assert sources.source().results("attention", CARD.name) is None
        silent.accept()[0].close()
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):
            silent.accept()
    assert caplog.text.count("no answer within 0.2 s") == 1


def test_results_that_come_too_late_serve_the_next_process(tmp_path, monkeypatch):
    with service(tmp_path, monkeypatch, tuned(4)) as operations:
        released, page = threading.Event(), operations.results_page
        monkeypatch.setattr(operations, "results_page", lambda **query: released.wait(60) and page(**query))
        monkeypatch.setenv("WARPTUNE_TIMEOUT", "0.05")
        assert answer() == ("default", None)
        released.set()
        eventually(lambda: list(tmp_path.glob("cache/**/*.jsonl.gz")))
    restart()
    assert answer() == ("exact", 4)


def asked(operations):
    misses.finish_asking()
    return sorted(tuple(job.problems[0][name] for name in "mnk") for job in operations.jobs())


def test_many_clients_with_many_near_sizes_cause_few_jobs(tmp_path, monkeypatch):
    def client(number):
        own, kernel = resolver.Configs(), resolver.registry().get("matmul")
        for m in range(12 + number, 170, 13):
            own.answer(kernel, SIZES | {"m": m, "n": 4096}, CARD)
        sources._service.cache_clear()

    with service(tmp_path, monkeypatch, tuned(4)) as operations:
        client(0)
        assert asked(operations) == []
        monkeypatch.setenv("WARPTUNE_TUNE_MISSES", "1")
        with ThreadPoolExecutor(2) as clients:
            list(clients.map(client, range(4)))
        assert asked(operations) == [(m, 4096, 4096) for m in (32, 64, 128)]


def test_a_missed_problem_is_rounded_to_one_whose_winner_it_can_use(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPTUNE_TUNE_MISSES", "1")
    with service(tmp_path, monkeypatch, tuned(4)) as operations:
        for m in (1001, 1003, 1016):
            answer(m=m, layout="tt")
        assert asked(operations) == [(1023, 4096, 4096), (1024, 4096, 4096)]


def test_a_weights_sizes_are_rounded_only_once_they_are_seen_to_change(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPTUNE_TUNE_MISSES", "1")
    monkeypatch.setattr(misses, "MOST_SHAPES", 3)
    with service(tmp_path, monkeypatch, tuned(4)) as operations:
        answer(m=100, n=576, k=1544)
        answer(m=576, n=1544, k=100, layout="tn")  # The weight's gradient.
        answer(m=100, n=50_257, k=576)
        assert asked(operations) == [(128, 576, 1544), (128, 50_257, 576), (576, 1544, 128)]
        for n in (3000, 3008, 3016):
            answer(m=1000, n=n)
        answer(m=1000, n=576, k=1544)
        assert asked(operations)[3:] == [(1024, 576, 1544), (1024, 3072, 4096)]


@given(st.tuples(*[st.integers(1, 2**20)] * 3))
def test_strict_rounding_stays_near_and_makes_no_size_smaller_or_better_aligned(extents):
    ours = dict(zip("mnk", extents, strict=True))
    kernel = resolver.registry().get("matmul")
    rounded = misses.strict_representative(Query(kernel, parse_problem(kernel, ours), CARD), ours)
    assert distance(ours, {name: rounded[name] for name in ours}) <= MAX_DISTANCE
    for name, size in ours.items():
        assert rounded[name] >= size
        assert math.gcd(rounded[name], 32) == math.gcd(size, 32)


def test_a_stale_result_is_tuned_again_unless_the_service_has_a_fresh_one(tmp_path, monkeypatch):
    def stale(result):
        return result.model_copy(update={"provenance": result.provenance.model_copy(update={"triton": "3.5.0"})})

    monkeypatch.setenv("WARPTUNE_TUNE_MISSES", "1")
    with service(tmp_path, monkeypatch, stale(tuned(4)), stale(tuned(4, m=64))) as operations:
        assert answer() == ("stale", 4)
        operations.publish(tuned(8, m=64))
        assert answer(m=64) == ("stale", 4)
        assert asked(operations) == [(16, 4096, 4096)]


def test_a_process_that_ends_at_once_still_gets_its_job(tmp_path, monkeypatch):
    program = """
import time
from warptune import Client
from warptune.runtime.lookup import misses
best = Client.best
Client.best = lambda *given, **named: time.sleep(3) or best(*given, **named)
misses.ask_for_job("matmul", {"m": 1, "n": 2, "k": 3}, "Test Card")
"""
    with service(tmp_path, monkeypatch, tuned(4)) as operations:
        subprocess.run([sys.executable, "-c", program], check=True)
        assert asked(operations) == [(1, 2, 3)]


@pytest.mark.parametrize(
    ("kernel", "problem", "pinned", "change"),
    [
        (
            "scaled_matmul",
            {"m": 4096, "n": 4096, "k": 7168},
            {"block_m": 128, "block_n": 256, "k_tiles": 1, "num_stages": 4, "consumers": 2, "store_chunks": 2},
            {"store_chunks": 8},
        ),
        (
            "grouped_matmul",
            {"experts": 3, "m": 72, "n": 72, "k": 128, "format": "float16", "layout": "nn"},
            {"block_m": 64, "block_n": 32, "k_tiles": 2, "num_stages": 8, "consumers": 1, "store_chunks": 1},
            {"num_stages": 6},
        ),
    ],
)
def test_a_config_that_0_1_0_pinned_is_fitted_into_shared_memory(kernel, problem, pinned, change, tmp_path, caplog):
    hopper = nominal_device("sm_90")
    pinned |= {"implementation": "hopper", "swap": False, "overlap": False, "consumer_registers": 232, "group_m": 16}
    pinned |= {"persistent": True, "split_k": 1, "store": "tma"}
    saved = {"kernel": kernel, "device": hopper.name, "problem": problem, "match": "default", "config": pinned}
    (file := tmp_path / "pins.json").write_text(json.dumps({"warptune_snapshot": 1, "answers": [saved]}))
    load_snapshot(file)
    _, found = resolver.configs().answer(resolver.registry().get(kernel), problem, hopper)
    assert found.config == pinned | change | {"multicast": "none"}
    assert f"runs with {change}" in caplog.text


@pytest.mark.usefixtures("no_estimates")
def test_a_snapshot_pins_every_problem(tmp_path, monkeypatch):
    store_locally(tuned(4))
    before = [answer(), answer(m=24), answer(m=512)]
    save_snapshot(file := tmp_path / "pins" / "model.json")
    store_locally(tuned(8, m=24), tuned(8, m=512), tuned(8, m=12))
    monkeypatch.setenv("WARPTUNE_SNAPSHOT", str(file))
    restart()
    save_snapshot(copy := tmp_path / "copy.json")
    assert copy.read_text() == file.read_text()
    assert [answer(), answer(m=24), answer(m=512)] == before == [("exact", 4), ("nearest", 4), ("default", None)]
    assert answer(m=12) == ("nearest", 4)

    document = json.loads(file.read_text())
    document["answers"][0]["config"]["block_m"] = 7
    file.write_text(json.dumps(document))
    load_snapshot(file)
    with pytest.raises(InvalidInput, match="not legal here: block_m cannot be '7'"):
        answer()

    document["answers"][0]["problem"]["epilogue"] = "own"
    file.write_text(json.dumps(document))
    load_snapshot(file)
    with pytest.raises(InvalidInput, match=r"snapshot's problem .* unknown epilogue 'own'.* Import your own epilogues"):
        answer(m=512)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (None, "No such file"),
        ("[]", "not a file that `save_snapshot` wrote"),
        ('{"warptune_snapshot": 3}', "has version 3"),
        ('{"warptune_snapshot": 1, "answers": [{}]}', "answers.0.kernel: Field required"),
    ],
)
def test_a_bad_snapshot_is_refused(tmp_path, text, reason):
    if text:
        (tmp_path / "pins.json").write_text(text)
    with pytest.raises(InvalidInput, match=reason):
        load_snapshot(tmp_path / "pins.json")


A, HEADS = torch.ones(4, 4), torch.ones(1, 2, 4, 32, dtype=torch.float16)
FP8 = A.to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: matmul(A, A), "set TRITON_INTERPRET=1"),
        (lambda: matmul(A, A[:3]), r"b \[k, n\], not \[4, 4\] and \[3, 4\]"),
        (lambda: matmul(A, A.half()), "must both be"),
        (lambda: matmul(A, A, bias=A), r"bias must have the shape \[4\]"),
        (lambda: matmul(A, A, epilogue="gleu"), "Did you mean 'gelu'"),
        (lambda: matmul(A, A[:, :3], epilogue="swiglu"), "even number of columns"),
        (lambda: matmul(A, A, out_dtype="float32"), "torch's bfloat16, float16 or float32, not 'float32'"),
        (lambda: warmup([SIZES]), "a list for each kernel"),
        (lambda: warmup({"matmul": SIZES}), "a list for each kernel"),
        (lambda: warmup({"matmul": None}), "a list for each kernel"),
        (lambda: matmul(A, A, scale=0.5), "scale must be a tensor, not float"),
        (lambda: matmul(A, None), "b must be a tensor, not NoneType"),
        (lambda: grouped_matmul(A, A[None], [4]), "offsets must be a tensor, not list"),
        (lambda: attention(HEADS, HEADS, HEADS, kv_lengths=[1]), "kv_lengths must be a tensor, not list"),
        (lambda: save_snapshot("."), "cannot write the snapshot"),
        (lambda: scaled_matmul(FP8, FP8), "scale_a must be torch.float32, not None"),
        (lambda: scaled_matmul(FP8, FP8, A, A), r"has the shape \[4, 1\], not \[4, 4\]"),
        (lambda: attention(HEADS, HEADS, HEADS, scale=0.0), "scale must be positive"),
        (lambda: attention(HEADS, HEADS[..., :16], HEADS), "k must have the shape"),
        (lambda: attention(HEADS, HEADS, HEADS, kv_lengths=torch.ones(1)), "kv_lengths must be torch.int32"),
    ],
)
def test_a_bad_call_is_told_why(call, message):
    with pytest.raises(WarptuneError, match=message):
        call()
