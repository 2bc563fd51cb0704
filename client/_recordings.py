"""A recording's files: a manifest, and a zip archive for each autotuned call. Reading them runs none of their code."""

import codecs
import hashlib
import io
import json
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar

from pydantic import BaseModel, Field, ValidationError, model_validator

from warptune.errors import InvalidInput
from warptune.records import Config, Digest, Problem, Record

VERSION = 1
_MANIFEST, _CALLS, _PARTS = "recording.json", "calls", "parts"
MOST_CALLS = 10_000
MOST_PROBLEMS = 50_000
LARGEST_CALL_BYTES = 128 << 20  # unpacked
_LARGEST_MANIFEST_BYTES = 64 << 20
_MOST_MEMBERS = 10_000
_HEADER = "call.json"
_Model = TypeVar("_Model", bound=BaseModel)


class SearchBudget(Record):
    trials: Annotated[int, Field(gt=0)] | None = None
    seconds: Annotated[float, Field(gt=0)] | None = None


class CallHeader(Record):
    """All of a call that the service and its workers read. Only a worker's children open the rest."""

    kernel: str = Field(pattern=r"^triton:[^/\x00-\x1f]+$", max_length=200)
    problem: Problem
    fingerprint: str = Field(pattern=r"^autotune-[\w:]{1,100}$")
    triton: str = Field(max_length=128)
    verified: Literal["reference", "consensus"]
    zeros: list[str] = Field(default=[])  # The winner answers only while these arguments are zero.
    # Those that pruning left. None for a space that nothing prunes.
    configs: Annotated[list[Config], Field(min_length=1)] | None
    space: SearchBudget | None = None  # None for a list

    @model_validator(mode="after")
    def _has_candidates(self) -> Self:
        if self.configs is None and self.space is None:
            raise ValueError("it has neither configs nor a space")
        return self


class ListedCall(Record):
    kernel: str
    problem: Problem
    digest: Digest


class CountedProblem(Record):
    problem: Problem
    count: Annotated[int, Field(gt=0, le=2**53)] = 1
    estimated_us: Annotated[float, Field(ge=1e-3, le=1e12)] = 1.0  # for one call


class Skipped(Record):
    kernel: str
    problem: Problem | None = None
    reason: str


class Manifest(Record):
    warptune_recording: int = VERSION
    calls: list[ListedCall] = Field(default=[], max_length=MOST_CALLS)
    # By kernel, what the program would ask of warptune's own. They hold no code.
    problems: dict[str, list[CountedProblem]] = Field(default={})
    skipped: list[Skipped] = Field(default=[])


def digest_of(archive: bytes) -> str:
    return hashlib.sha256(archive).hexdigest()


def call_file(folder: Path, digest: str) -> Path:
    return folder / _CALLS / f"{digest}.zip"


def part_file(folder: Path, name: str) -> Path:
    """Each process of a program that is being recorded writes manifests of its own, which `gather_parts` joins."""
    return folder / _PARTS / f"{name}.json"


def write_whole(file: Path, content: bytes) -> None:
    """Nobody sees it half written."""
    (partial := file.with_name(f"{uuid.uuid4()}.partial")).write_bytes(content)
    partial.replace(file)


def start_recording(folder: Path) -> None:
    try:
        if folder.exists() and any(folder.iterdir()):
            raise InvalidInput(f"{folder} is not empty. Give --out a new folder, or delete this one", "out")
        for name in (_CALLS, _PARTS):
            (folder / name).mkdir(parents=True)
    except OSError as error:
        raise InvalidInput(f"cannot make {folder}: {error.strerror or error}", "out") from None


def gather_parts(folder: Path) -> Manifest:
    """Ends a recording. One that holds nothing leaves its folder empty, for another try."""
    whole = Manifest()
    counted: dict[tuple[str, object], CountedProblem] = {}
    for file in sorted((folder / _PARTS).glob("*.json"), key=lambda file: file.stat().st_mtime_ns):
        part = Manifest.model_validate_json(file.read_bytes())
        whole.calls += part.calls
        whole.skipped += [each for each in part.skipped if each.problem or each not in whole.skipped]
        for kernel, problems in part.problems.items():
            for each in problems:
                if (first := counted.setdefault((kernel, tuple(each.problem.items())), each)) is not each:
                    first.count += each.count
    heaviest = sorted(counted.items(), key=lambda item: -item[1].count * item[1].estimated_us)
    for (kernel, _), each in heaviest[:MOST_PROBLEMS]:
        whole.problems.setdefault(kernel, []).append(each)
    for kernel in dict.fromkeys(kernel for (kernel, _), _ in heaviest[MOST_PROBLEMS:]):
        reason = f"a recording holds the {MOST_PROBLEMS:,} problems that take the most time"
        whole.skipped.append(Skipped(kernel=kernel, reason=reason))
    full = f"a recording holds at most {MOST_CALLS:,} calls"
    whole.calls, beyond = whole.calls[:MOST_CALLS], whole.calls[MOST_CALLS:]
    whole.skipped += [Skipped(kernel=call.kernel, problem=call.problem, reason=full) for call in beyond]
    # A later call for the same key may have had better luck.
    keys = {(call.kernel, frozenset(call.problem.items())) for call in whole.calls}
    whole.skipped = [
        each for each in whole.skipped if (each.kernel, frozenset((each.problem or {}).items())) not in keys
    ]
    for file in {*(folder / _CALLS).iterdir()} - {call_file(folder, call.digest) for call in whole.calls}:
        file.unlink()
    if whole.calls or whole.problems:
        write_whole(folder / _MANIFEST, whole.model_dump_json(indent=1).encode())
    else:
        (folder / _CALLS).rmdir()
    shutil.rmtree(folder / _PARTS)
    return whole


def read_manifest(folder: Path) -> Manifest:
    if not (file := folder / _MANIFEST).is_file():
        raise InvalidInput(f"{folder} is no recording: it has no {_MANIFEST}. `warptune record` makes one", "recording")
    return _parsed(Manifest, _read(file, _LARGEST_MANIFEST_BYTES).removeprefix(codecs.BOM_UTF8), str(file))


def read_call(folder: Path, listed: ListedCall) -> bytes:
    archive = _read(file := call_file(folder, listed.digest), LARGEST_CALL_BYTES)
    if digest_of(archive) != listed.digest:
        raise _damaged(str(file), "its SHA-256 is not the one in its name")
    header = header_of(archive)
    if (header.kernel, header.problem) != (listed.kernel, listed.problem):
        raise _damaged(str(folder / _MANIFEST), f"it lists {file.name} under another kernel or key than that call's")
    return archive


def pack_call(header: CallHeader, members: Mapping[str, bytes]) -> bytes:
    """The same content gives the same bytes."""
    fields = {"warptune_recording": VERSION, **header.model_dump()}
    members = {_HEADER: json.dumps(fields).encode(), **members}
    _check_size(sum(map(len, members.values())), len(members))
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)
    _check_size(packed.tell(), len(members))
    return packed.getvalue()


def header_of(archive: bytes) -> CallHeader:
    return _parsed(CallHeader, members_of(archive, only=_HEADER)[_HEADER], "a recorded call")


def members_of(archive: bytes, only: str | None = None) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(io.BytesIO(archive)) as opened:
            listed = [opened.getinfo(only)] if only else opened.infolist()
            _check_size(sum(member.file_size for member in opened.infolist()), len(opened.infolist()))
            if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in listed):
                raise zipfile.BadZipFile("it is not compressed with deflate")
            # With no size, `read` would inflate all that is there before it compared that with the stated size.
            return {member.filename: opened.open(member).read(member.file_size + 1) for member in listed}
    except InvalidInput:
        raise
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, ValueError, RuntimeError, OverflowError) as error:
        raise _damaged("a recorded call", str(error).strip('"') or "it is cut short") from None


def _check_size(size: int, members: int) -> None:
    if size > LARGEST_CALL_BYTES:
        raise InvalidInput(
            f"the call takes {size:,} bytes, and the limit is {LARGEST_CALL_BYTES >> 20} MiB", "recording"
        )
    if members > _MOST_MEMBERS:
        raise InvalidInput(f"the call has {members:,} parts, and the limit is {_MOST_MEMBERS:,}", "recording")


def _read(file: Path, largest_bytes: int) -> bytes:
    try:
        if (size := file.stat().st_size) > largest_bytes:
            raise InvalidInput(f"{file} takes {size:,} bytes, and the limit is {largest_bytes >> 20} MiB", "recording")
        return file.read_bytes()
    except OSError as error:
        raise _damaged(str(file), error.strerror or str(error)) from None


class _Versioned(Record):
    warptune_recording: int


def _parsed(model: type[_Model], content: bytes, name: str) -> _Model:
    try:
        if (version := _Versioned.model_validate_json(content).warptune_recording) != VERSION:
            remedy = "Upgrade warptune, or record again with this one"
            raise InvalidInput(f"{name} has format {version}, and this warptune reads {VERSION}. {remedy}", "recording")
        return model.model_validate_json(content)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(str(step)[:80] for step in first["loc"][:3])
        raise _damaged(name, f"{place}: {first['msg']}" if place else first["msg"]) from None


def _damaged(name: str, why: str) -> InvalidInput:
    return InvalidInput(f"{name} is damaged ({why}). Copy the recording again, or make a new one", "recording")
