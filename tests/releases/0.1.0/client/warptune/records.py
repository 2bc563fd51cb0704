"""The records that the client, the service, the database and the tuner share."""

from datetime import datetime
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

Scalar = bool | int | float | str | None
Problem = dict[str, Scalar]
Config = dict[str, Scalar]

Mode = Literal["tune", "bench"]
Sampler = Literal["auto", "tpe", "random", "grid"]
State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Status = Literal["ok", "wrong", "compile_error", "out_of_resources", "crashed", "timeout"]
Match = Literal["exact", "nearest", "stale", "default"]
Source = Literal["tuned", "bench", "published", "imported", "shipped"]
Microseconds = Annotated[float, Field(gt=0)]

INTERPRETER = "cpu-interpreter"
Item = TypeVar("Item")


def device_key(name: str) -> str:
    """Names with the same key are the same device: letter case is ignored, and `_` is a space."""
    return " ".join(name.replace("_", " ").split()).casefold()


class Record(BaseModel):
    """Unknown fields are ignored, so that a client keeps working against a newer service."""

    model_config = ConfigDict(allow_inf_nan=False)


class Device(Record):
    """A GPU model: enough to judge a config's legality with no GPU at hand."""

    name: str = Field(min_length=1, max_length=200)
    target: str
    sm_count: int = Field(gt=0, le=65536)
    memory_bytes: int | None = Field(default=None, gt=0, lt=2**63)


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


class Result(Record):
    """A job's winner for one problem."""

    kernel: str
    problem: Problem
    device: str
    config: Config
    time_us: Microseconds
    baselines: dict[str, Microseconds] = {}
    provenance: Provenance
    spread: float | None = Field(default=None, description="The samples' interquartile range over their median")
    source: Source = "published"
    eligible: bool = Field(
        default=True,
        description="False where lookups pass it over: a bench result, or a restricted search that lost its race",
    )
    match: Match | None = Field(default=None, description="For a bench of the stored answer, how that answer matched")
    default_time_us: Microseconds | None = None
    runners_up: list[Finalist] = []
    resources: Resources | None = None
    flops: float | None = None
    bytes_moved: float | None = None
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
    only: dict[str, list[Scalar]] = Field(default={}, description="Restricts parameters to these values")
    configs: list[Config] = Field(
        default=[], max_length=1_000, description="To tune: tried first. To bench: timed in place of the winner"
    )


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


class Page(Record, Generic[Item]):
    items: list[Item]
    next: str | None = None
