"""What a worker is asked to do, and what it says about itself."""

from pydantic import BaseModel, Field

from warptune.errors import WarptuneError
from warptune.records import Config, Device, Match, Mode, Problem, Sampler, Scalar, Status, Trial


class Observation(BaseModel):
    config: Config
    status: Status
    time_us: float | None = None
    compile_s: float | None = None


class Precedent(BaseModel):
    """What earlier jobs saw for one problem of the same kernel on one device."""

    problem: Problem
    device: str
    observations: list[Observation]
    winner: Config | None = None


class Task(BaseModel):
    """One problem of one job."""

    kernel: str
    problem: Problem
    mode: Mode = "tune"
    trials: int | None = None
    seconds: float | None = None
    trial_timeout_s: float | None = None
    seed: int = 0
    sampler: Sampler = "auto"
    only: dict[str, list[Scalar]] = {}
    configs: list[Config] = []
    code: dict[str, str] = {}
    # The lookup's answer when the task starts. It enters the final round, and a bench with no configs times it.
    incumbent: Config | None = None
    incumbent_match: Match = "default"
    # An earlier job found them wrong with this very code. One that passes now is wrong at times, and cannot win.
    withheld: list[Config] = []
    # This task's own trials from before a restart. They count against the budget and are not repeated.
    resumed: list[Trial] = []
    # The most relevant first.
    history: list[Precedent] = []
    # The calibration of the kernel's estimate for this family and device.
    weights: dict[str, float] = {}
    # If not, the task ends with its trials, and has no result.
    has_final_round: bool = True
    # The archive, for a job of a recording. It takes the place of a loaded kernel.
    recorded_call: bytes | None = Field(default=None, repr=False)


class WorkerInfo(BaseModel):
    device: Device
    gpu_count: int
    triton: str


class TaskFailed(WarptuneError):
    """The task gave no result. The worker can take the next one."""


class WorkerLost(WarptuneError):
    """The worker's process ended, or never started. Its task can be run again on a new one."""
