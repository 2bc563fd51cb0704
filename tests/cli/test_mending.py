"""What a bad import or a damaged record spoils is named, and can be mended."""

import json
import logging
import sys

import pytest
from support.cases.stored import CARD, eventually, result_for
from support.services.command import Command
from support.services.scripted_pool import TINY, scripted
from support.services.threaded_api import api_of

from warptune import Client, InvalidInput, NotFound
from warptune.service.operations import Operations

ONE, TWO = {"block": 1, "unroll": 1}, {"block": 2, "unroll": 1}
MISTAKEN = CARD.model_copy(update={"target": "sm_80", "memory_bytes": 80})
DAMAGES = ['{"kernel": "tiny", "prob', "[]", "null", '{"time_us": -1}']


def described(backend):
    [device] = backend.devices()
    return device.target, device.memory_bytes


def damage(operations, table, text, which="1 = 1", column="record"):
    with operations.database.write() as connection:
        assert connection.exec_driver_sql(f"UPDATE {table} SET {column} = '{text}' WHERE {which}").rowcount


def test_a_workers_description_wins(database_url):
    with Operations(database_url, TINY) as operations:
        operations.publish(result_for({"n": 8}, ONE, device=MISTAKEN, day=9), imported=True)
    with scripted(database_url) as (operations, _):
        eventually(lambda: operations.devices()[0].workers)
        assert described(operations) == (CARD.target, CARD.memory_bytes)
        with pytest.raises(InvalidInput, match="is attached"):
            operations.correct_device(MISTAKEN)
        operations.publish(result_for({"n": 16}, ONE, device=CARD.model_copy(update={"memory_bytes": 80})))
        assert operations.publish(result_for({"n": 8}, TWO), imported=True).serving
    with Operations(database_url) as operations:
        assert described(operations) == (CARD.target, CARD.memory_bytes)


def test_an_operator_corrects_a_device(database_url, tmp_path):
    right = result_for({"n": 8}, TWO)
    with Operations(database_url, TINY) as operations, api_of(operations) as http, Client(str(http.base_url)) as client:
        client.publish(result_for({"n": 8}, ONE, device=MISTAKEN, day=9), imported=True)
        with pytest.raises(InvalidInput, match="--set target="):
            client.publish(right)
        with pytest.raises(NotFound, match="Did you mean 'Test Card'"):
            client.correct_device(CARD.model_copy(update={"name": "Test Cart"}))
        with pytest.raises(InvalidInput, match="target"):
            client.correct_device(CARD.model_copy(update={"target": "hopper"}))
        command = Command(tmp_path, f"--server={client.url}")
        assert "Did you mean 'memory_bytes'" in command("devices", CARD.name, "--set=memory=1", status=2).stderr
        assert "greater than 0" in command("devices", CARD.name, "--set=sm_count=0", status=2).stderr
        assert described(client) == ("sm_80", 80)

        changes = "--set=target=sm_90", f"--set=memory_bytes={CARD.memory_bytes}"
        [shown] = command.json("devices", "test_card", *changes)["items"]
        assert shown.items() >= CARD.model_dump(mode="json").items()
        assert client.publish(right).serving
        assert client.best("tiny", {"n": 8}).config == TWO
        assert len(list(client.results())) == 2


def test_malformed_lines_cost_time_in_proportion(tmp_path):
    """The limit is on the process's CPU time. Scanning the file anew for each line would take minutes."""
    lines = 50_000
    (tmp_path / "bad.jsonl").write_text(f'{{"kernel": {"x" * 300}\n' * lines)
    code = (
        "import resource; resource.setrlimit(resource.RLIMIT_CPU, (30, 30)); from warptune.cli.main import main; main()"
    )
    command = Command(tmp_path, f"--db=sqlite:///{tmp_path}/a.db", program=(sys.executable, "-c", code))
    refused = command.json("import", "bad.jsonl", status=2)["refused"]
    assert [each["line"] for each in refused] == list(range(1, lines + 1))


def test_export_names_a_damaged_result_and_writes_the_rest(tmp_path):
    url = f"sqlite:///{tmp_path}/a.db"
    with Operations(url, TINY) as operations:
        operations.publish_all([result_for({"n": 8}, ONE), result_for({"n": 64}, TWO)])
        damage(operations, "results", DAMAGES[0], "id = 1")
    ended = Command(tmp_path, f"--db={url}", f"--kernels={TINY[0]}")("export")
    assert [json.loads(line)["config"] for line in ended.stdout.splitlines()] == [TWO]
    assert "the Result record 1 in the database is damaged" in ended.stderr


@pytest.mark.parametrize("text", DAMAGES[::3])
def test_a_damaged_result_or_device_is_passed_over_and_mended(database_url, text, caplog):
    first, second = result_for({"n": 8}, ONE, day=9), result_for({"n": 64}, TWO, day=9)
    with Operations(database_url, TINY) as operations, api_of(operations) as http, Client(str(http.base_url)) as client:
        client.publish_all([first, second])
        damage(operations, "results", text)
        with caplog.at_level(logging.WARNING):
            assert list(client.results()) == []
        assert "left out: the Result record 2" in caplog.text
        assert [client.best("tiny", {"n": n}).match for n in (8, 9)] == ["default"] * 2

        damage(operations, "devices", text)
        assert client.devices() == []
        assert client.publish(first).serving
        assert client.publish(result_for({"n": 64}, ONE)).serving
        assert [client.best("tiny", {"n": n}).config for n in (8, 9, 64)] == [ONE] * 3


@pytest.mark.parametrize(
    ("table", "column"),
    [
        ("trials", "record"),
        ("winners", "problem"),
        ("results", "record"),
        ("devices", "record"),
        ("jobs", "options"),
        ("problems", "fields"),
    ],
)
def test_no_damaged_record_fails_without_its_cause(tmp_path, table, column):
    paths = "/v1/jobs", "/v1/jobs/1", "/v1/jobs/1/trials", "/v1/results", "/v1/devices", "/v1/configs/tiny?n=9"
    pages = "/", "/jobs", "/jobs/1", "/results", "/results/1", "/metrics"
    with scripted(url := f"sqlite:///{tmp_path}/a.db") as (operations, pool):
        job = operations.tune("tiny", [{"n": 8}])
        pool.next().finish()
        operations.wait(job.id, 60)
    with Operations(url, TINY) as operations, api_of(operations) as http:
        for text in DAMAGES[: 1 if table == "winners" else None]:
            damage(operations, table, text, column=column)
            replies = {path: http.get(path) for path in (*paths, *pages)}
            assert any("is damaged" in reply.text for reply in replies.values()) or text == DAMAGES[-1]
            for path, reply in replies.items():
                assert reply.status_code < 500 or "is damaged" in reply.text, (text, path)
