"""Reading a recording, which needs no torch."""

import json
import shutil
import sys
import zipfile

import pytest
from support.cases.finished_jobs import run_job
from support.cases.recordings import SAMPLE, repacked, sample_call
from support.cases.stored import CARD
from support.services.command import Command

from warptune import InvalidInput
from warptune._recordings import (
    LARGEST_CALL_BYTES,
    Manifest,
    call_file,
    digest_of,
    header_of,
    read_manifest,
    start_recording,
)
from warptune.cli._jobs.against import paired_calls
from warptune.cli._jobs.recording import open_recording
from warptune.records import RecordedJobRequest
from warptune.service.operations import Operations


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "recording")


def test_a_dry_run_lists_the_problems_and_contacts_nothing(remote):
    header = header_of(sample_call())
    listed = {"problems": {header.kernel: [header.problem]}, "skipped": [], "jobs": []}
    assert remote.json("tune", f"--recording={SAMPLE}", "--dry-run") == listed


def test_problems_alone_need_no_leave_to_run_code(remote, folder):
    assert "serve --accept-code" in remote("tune", f"--recording={folder}", status=1).stderr
    problems = {"paced": [{"problem": {"n": 32}, "count": 2}, {"problem": {"n": 64}, "count": 3, "estimated_us": 4}]}
    (folder / "recording.json").write_text(json.dumps({"warptune_recording": 1, "problems": problems}))
    printed = remote.json("tune", f"--recording={folder}", "--trials=2")
    assert printed["problems"] == {"paced": [{"n": 64}, {"n": 32}]}
    jobs = [(job["problems"][0]["n"], job["trials"], job["state"]) for job in printed["jobs"]]
    assert jobs == [(64, 2, "succeeded"), (32, 1, "succeeded")]


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("*.json", None, "is no recording"),
        ("*.json", lambda content: content[:40], r"recording\.json is damaged \(Invalid JSON"),
        ("*.json", lambda content: content.replace(b'recording": 1', b'recording": 2'), "has format 2.*Upgrade"),
        ("*.json", lambda content: content.replace(b'"digest": "', b'"digest": "../'), r"damaged \(calls\.0\.digest"),
        ("*.json", lambda content: content.replace(b"gather", b"other"), "under another kernel or key"),
        ("calls/*", None, r"\.zip is damaged \(No such file"),
        ("calls/*", lambda content: content[:-1], r"\.zip is damaged \(its SHA-256"),
    ],
)
def test_damage_is_named(folder, pattern, change, message):
    [file] = folder.glob(pattern)
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    with pytest.raises(InvalidInput, match=message):
        open_recording(folder, None)


def test_a_manifest_may_be_saved_by_a_windows_editor(folder):
    file = folder / "recording.json"
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert open_recording(folder, None) == open_recording(SAMPLE, None)


def test_against_races_every_call_of_a_key_and_pairs_the_unchanged_ones(tmp_path):
    [sample], names = read_manifest(SAMPLE).calls, {}
    for age, versions in {"old": "ab", "new": "bcd"}.items():
        start_recording(folder := tmp_path / age)
        calls = []
        for version in versions:
            archive = repacked(sample_call(), fingerprint=f"autotune-{version}")
            calls.append(sample.model_copy(update={"digest": digest_of(archive)}))
            call_file(folder, calls[-1].digest).write_bytes(archive)
            names[calls[-1].digest] = version
        (folder / "recording.json").write_text(Manifest(calls=calls).model_dump_json())
    pairs = paired_calls(tmp_path / "new", tmp_path / "old", None)
    assert [names[old.digest] + names[new.digest] for old, new in pairs] == ["bb", "ac"]


def test_a_call_that_would_unpack_past_the_limit_is_refused(folder):
    [file] = folder.glob("calls/*")
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("data/zeros", bytes(LARGEST_CALL_BYTES))
    with pytest.raises(InvalidInput, match="the limit is 128 MiB"):
        header_of(file.read_bytes())


def test_wait_does_not_run_a_recordings_job_unasked(local):
    with Operations(local.env["WARPTUNE_DB"]) as stored:
        run_job(stored.database, 8, 1)
        stored.catalog.accepts_code = True
        job = stored.tune_calls(RecordedJobRequest(calls=[stored.store_call(sample_call()).digest], device=CARD.name))
    with local.start("wait", job.id) as waiting:
        assert any("give --accept-code" in line for line in waiting.stderr)
        waiting.kill()


@pytest.mark.exhaustive
def test_wait_resumes_it_if_told_to(local):
    [job] = local.json("tune", f"--recording={SAMPLE}", "--detach")["jobs"]
    assert local.json("wait", job["id"], "--accept-code")["state"] == "succeeded"


def test_record_keeps_what_is_in_the_folder_and_passes_on_the_programs_status(folder, tmp_path):
    warptune = Command(tmp_path, env={"TRITON_INTERPRET": "1"})
    assert "is not empty" in warptune("record", f"--out={folder}", "--", "true", status=2).stderr
    assert open_recording(folder, None).calls
    warptune("record", "--out=new", "--", sys.executable, "-c", "exit(7)", status=7)
    assert "nothing was recorded" in warptune("record", "--out=new", "--", "true", status=1).stderr
