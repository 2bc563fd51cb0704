"""The records that the client, the service, the database and the tuner share."""

import operator
from datetime import datetime
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, GetCoreSchemaHandler
from pydantic_core import CoreSchema

Scalar = bool | int | float | str | None
Problem = dict[str, Scalar]
Config = dict[str, Scalar]

Mode = Literal["tune", "bench"]
Sampler = Literal["auto", "tpe", "random", "grid"]
State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Status = Literal["ok", "wrong", "compile_error", "out_of_resources", "crashed", "timeout"]
Match = Literal["exact", "nearest", "stale", "default"]
ResultStatus = Literal["served", "stale", "superseded", "overruled", "illegal", "wrong"]
Source = Literal["tuned", "bench", "published", "imported", "shipped"]
# In the order of a comparison's list. `bare` has no baseline in common, and `same` is one result on both sides.
Verdict = Literal["slower", "level", "faster", "bare", "only_a", "only_b", "same"]
Microseconds = Annotated[float, Field(gt=0)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]

INTERPRETER = "cpu-interpreter"
CODE_TOKEN_HEADER = "Warptune-Code-Token"
MOST_PARTS = 48
MOST_PUBLISHED_TRIALS = 2_000
LONGEST_REASON = 2_000
Item = TypeVar("Item")


def device_key(name: str) -> str:
    """Names with the same key are the same device: letter case is ignored, and `_` is a space."""
    return " ".join(name.replace("_", " ").split()).casefold()


def _fail_fast(schema: object) -> None:
    """Every list and map stops at its first bad item. Pydantic would keep some 6 KB of errors for each."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        for part in ("schema", "items_schema", "values_schema"):
            _fail_fast(schema.get(part))
        for part in (*schema.get("choices", ()), *schema.get("fields", {}).values()):
            _fail_fast(part)


class Record(BaseModel):
    """Unknown fields are ignored, so that a client keeps working against a newer service."""

    model_config = ConfigDict(allow_inf_nan=False)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler) -> CoreSchema:
        _fail_fast(schema := handler(source))
        return schema


class Device(Record):
    """A GPU model: enough to judge a config's legality with no GPU at hand."""

    name: str = Field(min_length=1, max_length=200)
    target: str
    sm_count: int = Field(gt=0, le=65536)
    memory_bytes: int | None = Field(default=None, gt=0, lt=2**63)
    shared_bytes: int | None = Field(
        default=None, ge=2**14, le=2**24, description="The most shared memory (LDS) for one program, as the card tells"
    )
    pci_id: int | None = Field(default=None, ge=0, le=0xFFFF, description="An AMD card's PCI device ID")


class Node(Record):
    """A machine of a Ray cluster, and its workers for one device."""

    name: str
    workers: int
    triton: str
    differences: list[str] = Field(default=[], description="Where its Triton or kernel code is not the scheduler's")


class DeviceInfo(Device):
    """A device that is attached, or that has results."""

    workers: int = 0
    busy: int = 0
    nodes: list[Node] = Field(default=[], description="Where the workers run. Empty without Ray")


class Resources(Record):
    """What a build takes: the most over the kernels that one launch starts."""

    shared_bytes: int
    registers: int | None = None
    spills: int | None = Field(default=None, description="Bytes of local memory for each thread")


class Trial(Record):
    """One config tried on one problem."""

    problem: Problem
    config: Config
    status: Status
    time_us: Microseconds | None = None
    detail: str | None = Field(default=None, description="The compiler's message, or the worst mismatch")
    command: str | None = Field(default=None, description="The `warptune launch` line that repeats a failed trial")
    compile_s: float | None = None
    elapsed_s: float = Field(default=0.0, description="Seconds of this problem's budget spent when the trial ended")
    resources: Resources | None = None
    fingerprint: str | None = None
    triton: str | None = Field(default=None, description="Given with a failed trial")


class WrongConfig(Record):
    """A config that gave a wrong result for a problem. Lookups withhold it."""

    kernel: str
    problem: Problem
    device: str
    target: str
    config: Config
    fingerprint: str
    triton: str | None = None
    detail: str = ""
    found_at: AwareDatetime


class Ceilings(Record):
    """What the device reached in a large copy, counting reads and writes, and in the vendor's bfloat16 product."""

    gigabytes_per_s: float = Field(gt=0)
    tflops: float = Field(gt=0)


class Provenance(Record):
    """Where a result comes from."""

    device: Device
    triton: str
    fingerprint: str
    measured_at: AwareDatetime
    torch: str | None = None
    driver: str | None = None
    warptune: str | None = None
    node: str | None = Field(default=None, description="The machine of a Ray cluster that measured it")
    timing: str | None = None
    verified: Literal["reference", "consensus"] = "reference"
    disturbances: list[str] = Field(default=[], description="Other load on the GPU, or throttling, during the race")
    ceilings: Ceilings | None = None


class Finalist(Record):
    """A config's time in the race that decided a result."""

    config: Config
    time_us: Microseconds
    spread: float | None = None


class Calibration(Record):
    """What a task's trials say of the kernel's cost model: the normal equations for the logs of its parts' weights."""

    model: str = Field(max_length=64, description="A digest of the estimate's code")
    parts: list[str] = Field(max_length=MOST_PARTS)
    gram: list[Annotated[float, Field(ge=-1e4, le=1e4)]] = Field(description="The upper triangle, row by row")
    moments: list[Annotated[float, Field(ge=-1e4, le=1e4)]]


class Result(Record):
    """A job's winner for one problem."""

    kernel: str
    problem: Problem
    device: str
    config: Config
    time_us: Microseconds
    baselines: dict[str, Microseconds] = {}
    failed_baselines: list[str] = Field(default=[], description="Those that could not be timed; `notes` says why")
    provenance: Provenance
    spread: float | None = Field(default=None, description="The samples' interquartile range over their median")
    source: Source = "published"
    eligible: bool = Field(
        default=True,
        description="False where lookups pass it over: a bench result, or a restricted search that lost its race",
    )
    superseded: bool = Field(
        default=False, description="Set in lists of winners and in exports, where lookups give another result"
    )
    match: Match | None = Field(default=None, description="For a bench of the stored answer, how that answer matched")
    default_time_us: Microseconds | None = None
    runners_up: list[Finalist] = []
    resources: Resources | None = None
    flops: float | None = None
    bytes_moved: float | None = None
    calibration: Calibration | None = None
    notes: list[str] = Field(default=[], description="Finalists and baselines that failed in the race, and why")

    @property
    def speedup(self) -> float | None:
        """The fastest baseline's time over ours."""
        return min(self.baselines.values()) / self.time_us if self.baselines else None

    @property
    def tflops(self) -> float | None:
        return self.flops / self.time_us / 1e6 if self.flops else None

    @property
    def gigabytes_per_s(self) -> float | None:
        return self.bytes_moved / self.time_us / 1e3 if self.bytes_moved else None


def autotuned_source(result: Result) -> str | None:
    """The digest of its kernel's source in an `autotune` winner's fingerprint. Those of `autotune-1` have none."""
    parts = result.provenance.fingerprint.split(":")
    return parts[1] if len(parts) == 3 and parts[0].startswith("autotune-") else None


class Answer(Record):
    """The config to use for a problem on a device, and how well it is known to fit."""

    kernel: str
    problem: Problem
    device: str
    config: Config
    match: Match
    result: Result | None = None
    devices_with_results: list[str] = Field(default=[], description="Given with a `default` answer")


class JobRequest(Record):
    """What to tune or benchmark. The budget is for each problem."""

    model_config = ConfigDict(extra="forbid")

    kernel: str = Field(max_length=200)
    problems: list[Problem] = Field(min_length=1, max_length=10_000)
    mode: Mode = "tune"
    device: str | None = Field(default=None, max_length=200)
    trials: int | None = Field(default=None, gt=0, le=100_000, strict=True)
    seconds: float | None = Field(default=None, gt=0, le=7 * 86_400, strict=True)
    trial_timeout_s: float | None = Field(default=None, gt=0, le=3_600, strict=True)
    seed: int = Field(default=0, ge=0, lt=2**31, strict=True)
    sampler: Sampler = Field(default="auto", description="`auto` learns from earlier jobs; the others are Optuna's")
    only: dict[str, Annotated[list[Scalar], Field(max_length=1_000)]] = Field(
        default={}, max_length=256, description="Restricts parameters to these values"
    )
    configs: list[Config] = Field(
        default=[], max_length=1_000, description="To tune: tried first. To bench: timed in place of the winner"
    )
    code: dict[str, str] = Field(
        default={}, max_length=1_000, description="Digests of the sender's source. With other source, the job fails"
    )


class RecordedCall(Record):
    """An autotuned call that a service has stored."""

    digest: Digest = Field(description="The SHA-256 of its file")
    kernel: str
    problem: Problem


class RecordedJobRequest(Record):
    """Which stored calls to tune. They are of one kernel. The budget is for each call that has a space to search."""

    model_config = ConfigDict(extra="forbid")

    calls: list[Digest] = Field(min_length=1, max_length=10_000)
    device: str | None = Field(default=None, max_length=200)
    trials: int | None = Field(default=None, gt=0, le=100_000, strict=True)
    seconds: float | None = Field(default=None, gt=0, le=7 * 86_400, strict=True)
    trial_timeout_s: float | None = Field(default=None, gt=0, le=3_600, strict=True)
    seed: int = Field(default=0, ge=0, lt=2**31, strict=True, description="Seeds the floats that are drawn anew")


class Progress(Record):
    """Where one problem of a job stands."""

    problem: Problem
    state: State
    trials: int = 0
    failed_trials: int = 0
    best_time_us: Microseconds | None = None
    error: str | None = None


class Job(Record):
    id: int
    kernel: str
    mode: Mode
    device: str
    state: State
    error: str | None = None
    waiting: str | None = Field(default=None, description="Why an unfinished job makes no headway")
    problems: list[Problem]
    trials: int | None = None
    seconds: float | None = None
    trial_timeout_s: float | None = None
    seed: int = 0
    sampler: Sampler = "auto"
    only: dict[str, list[Scalar]] = {}
    configs: list[Config] = []
    calls: list[str] = Field(default=[], description="For a job of a recording, the digests of its calls")
    progress: list[Progress] = []
    results: list[Result] = []
    shipped: bool = Field(default=False, description="Recorded by warptune's authors, and shipped with the package")
    created_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None

    @property
    def finished(self) -> bool:
        return self.state not in ("queued", "running")


class Implementation(Record):
    """One way to compute a kernel, on one target."""

    name: str
    target: str
    run_on_hardware: bool | None = Field(description="False: compiled, not run on hardware. None: not declared")
    space: dict[str, list[Scalar]]
    descriptions: dict[str, str] = Field(default={}, description="What each parameter means, where its kernel says")


class KernelInfo(Record):
    """A kernel. `spaces` and `source` are given only where one kernel is asked for."""

    name: str
    summary: str = ""
    problem_schema: dict[str, Any]
    suites: dict[str, list[Problem]] = {}
    spaces: list[Implementation] = []
    source: dict[str, str] = Field(default={}, description="Source text by module name")


class Published(Record):
    """What became of a published or imported result."""

    result: Result
    stored: bool = Field(description="False if the same result was there already")
    serving: bool = Field(description="Whether lookups of its problem now give it")
    note: str | None = None


class Refused(Record):
    """Why one result of a batch was not stored."""

    detail: str
    field: str | None = None


class ResultBatch(Record):
    results: list[Result] = Field(max_length=1_000)


class NoResult(Record):
    """Why `autotune` has no winner to store for a key."""

    kernel: str
    problem: Problem
    device: Device
    reason: str = Field(min_length=1, max_length=LONGEST_REASON)
    ended_at: AwareDatetime


class Tuning(Record):
    """The trials that `autotune` made in a program for one key. It has either their `result` or a `failure`."""

    result: Result | None = None
    failure: NoResult | None = None
    trials: list[Trial] = Field(min_length=1, max_length=MOST_PUBLISHED_TRIALS)
    elapsed_s: float = Field(ge=0, le=30 * 86_400)
    most_trials: int | None = Field(default=None, gt=0, le=100_000, description="The search's budget")
    most_seconds: float | None = Field(default=None, gt=0, le=7 * 86_400)


class WrongConfigBatch(Record):
    wrong_configs: list[WrongConfig] = Field(max_length=1_000)


class Page(Record, Generic[Item]):
    items: list[Item]
    next: str | None = None
    damaged: list[str] = Field(
        default=[], exclude_if=operator.not_, description="The stored records that were left out as unreadable, and why"
    )


class Compared(Record):
    """One problem of a comparison. A side that lacks it is null."""

    verdict: Verdict
    change: float | None = Field(description="B's ratio to the shared baseline over A's, less 1: -0.2 is 20% slower")
    noise: float | None
    a: Result | None
    b: Result | None


class Comparison(Record):
    """Two sides' results, the worst change first. The figures are of all pages."""

    counts: dict[Verdict, int]
    mean_speedup: float | None = Field(description="The geometric mean of B's ratio over A's")
    across_tritons: int = Field(description="Problems whose two results have different Triton versions")
    items: list[Compared]
    next: str | None = None
