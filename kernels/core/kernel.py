"""The `Kernel` interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

import pydantic
import torch

from warptune.records import Config, Device, Scalar

EXACT_MARK = "warptune: matched exactly"
# An integer that is no size, so `nearest` never ranges over it: `heads: Exact`, or `Annotated[PositiveInt, Exact]`.
Exact = Annotated[int, EXACT_MARK]

# For kernels and epilogues. Their names go into URLs and command lines.
NAME_PATTERN, NAME_RULE = r"(?a)\w[\w.-]{0,99}", "up to 100 letters, digits, '_', '.' and '-'"

Choices = Mapping[str, Sequence[Scalar]]
# Seconds, or named parts in seconds that add up to it.
Estimate = float | Mapping[str, float]


class Cost(NamedTuple):
    """The arithmetic that a problem needs, and the fewest bytes that it must move."""

    flops: float
    bytes_moved: float


class Tolerance(NamedTuple):
    """An element passes within `relative * abs(expected) + of_rms * local_rms + absolute`.

    The local RMS is that of the expected values in the element's own row and column, less masks and outliers.
    """

    relative: float = 0.0
    of_rms: float = 0.0
    absolute: float = 0.0


class Kernel(ABC):
    """An operation with its problem schema, space, reference and launcher.

    `space`, `rejects`, `skips`, `default`, `starts`, `estimate` and `cost` must work with no GPU.
    """

    name: ClassVar[str]
    Problem: ClassVar[type[pydantic.BaseModel]]
    # Parameters added after results were stored, each with the value that those results' configs take.
    added_parameters: ClassVar[Mapping[str, Scalar]] = {}
    # What each parameter means, for the dashboard and `warptune kernels`.
    parameter_descriptions: ClassVar[Mapping[str, str]] = {}

    @abstractmethod
    def space(self, problem: Any, device: Device) -> Choices | Sequence[Choices]:
        """Each parameter's values, or a list of such spaces with `implementation` naming each."""

    @abstractmethod
    def inputs(self, problem: Any, torch_device: torch.device) -> Sequence[Any]:
        """Random inputs. The generator is seeded. `torch_device` may be `meta`."""

    @abstractmethod
    def output(self, problem: Any, torch_device: torch.device) -> Any:
        """An empty output tensor, or a tuple of them."""

    @abstractmethod
    def reference(self, problem: Any, *inputs: Any, **_: Any) -> Any:
        """What the output should hold, computed by PyTorch in higher precision."""

    @abstractmethod
    def launch(self, problem: Any, config: Config, out: Any, *inputs: Any, **_: Any) -> None:
        """Starts the kernels. It may allocate workspace, but reads no tensor's values on the host."""

    def rejects(self, problem: Any, config: Config, device: Device) -> str | None:
        """Why this config is illegal, or None."""
        return None

    def skips(self, problem: Any, config: Config, device: Device) -> bool:
        """Whether a legal config is not worth a trial. It can still be served, or asked for by name."""
        return False

    def default(self, problem: Any, device: Device) -> Config | None:
        """The config to use where no stored result is near. None means the first legal one."""
        return None

    def starts(self, problem: Any, device: Device) -> Iterable[Config]:
        """Configs that a search should try early, the most promising first."""
        return ()

    def estimate(self, problem: Any, config: Config, device: Device) -> Estimate | None:
        """A cost model: a legal config's time in seconds, or named parts that add up to it. None for no estimate."""
        return None

    def rounded(self, problem: Any) -> Any:
        """The problem whose config a program takes for this one, unless this one has a stored result.

        It spares a lookup for each size, where sizes change from call to call.
        """
        return problem

    def initial(self, problem: Any, *inputs: Any, **_: Any) -> Any:
        """The outputs' starting values, restored before each run. None for an output that is only written."""
        return None

    def prepare(self, problem: Any, config: Config, *inputs: Any, **_: Any) -> Sequence[Any]:
        """The inputs as `launch` wants them. Untimed, so only for work done once, such as packing weights."""
        return inputs

    def baselines(self, problem: Any, *inputs: Any, **_: Any) -> Mapping[str, Callable[[], object]]:
        """Rivals to race, by name. Each is called with no arguments and leaves the inputs unchanged."""
        return {}

    def cost(self, problem: Any) -> Cost | None:
        return None

    def tolerance(self, problem: Any) -> Tolerance | float | Sequence[Tolerance | float | None] | None:
        """The error allowed, for all outputs or for each. A number sets `relative` and `of_rms`; None goes by dtype."""
        return None

    def suites(self) -> Mapping[str, Sequence[Mapping[str, Scalar]]]:
        """Named lists of problems. `warptune selftest` runs the one named `selftest`."""
        return {}

    def code(self, problem: Any, config: Config) -> Sequence[object]:
        """The functions that run this config. Its fingerprint covers their modules, and what those import."""
        return (self.prepare, self.launch)

    def describe_parameters(self, implementation: str) -> Mapping[str, str]:
        """`parameter_descriptions`, for a kernel whose implementations give one name different meanings."""
        return self.parameter_descriptions

    def run_on_hardware(self, implementation: str, target: str) -> bool | None:
        """False for an implementation that its authors have only compiled for this target. None if undeclared."""
        return None
