"""A kernel that has a table of implementations, each with its own launcher and configs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice, zip_longest
from typing import Any, ClassVar, NamedTuple, Protocol

from warptune.kernels.core.kernel import Choices, Estimate, Kernel
from warptune.records import Config, Device, Scalar


class ConfigRules(Protocol):
    """An implementation's configs. The members mean what `Kernel`'s do."""

    def space(self, device: Device, /) -> Choices | None:
        """None for a device that it cannot run on."""

    def rejects(self, problem: Any, config: Config, device: Device, /) -> str | None: ...

    def skips(self, problem: Any, config: Config, device: Device, /) -> bool: ...

    def starts(self, problem: Any, device: Device, /) -> Iterable[Config]:
        """The first is its default."""


class Implementation(NamedTuple):
    # Takes the problem, the config and the tensors.
    launch: Callable[[Any, Config, Any], None]
    configs: ConfigRules
    # The targets on whose hardware it has been verified. For any other it has only been compiled.
    ran_on: tuple[str, ...] = ()
    # What each parameter means. Under `implementation`, what this one is.
    descriptions: Mapping[str, str] = {}
    # As `Kernel.estimate`. Its `starts` then come in that order, and lazily.
    estimate: Callable[[Any, Config, Device], Estimate | None] | None = None


class ImplementedKernel(Kernel):
    # The default is the first that can run the problem.
    implementations: ClassVar[Mapping[Scalar, Implementation]]

    def implementation(self, config: Config) -> Implementation:
        return self.implementations[config["implementation"]]

    def space(self, problem: Any, device: Device) -> list[Choices]:
        return [space for each in self.implementations.values() if (space := each.configs.space(device))]

    def rejects(self, problem: Any, config: Config, device: Device) -> str | None:
        return self.implementation(config).configs.rejects(problem, config, device)

    def skips(self, problem: Any, config: Config, device: Device) -> bool:
        return self.implementation(config).configs.skips(problem, config, device)

    def default(self, problem: Any, device: Device) -> Config:
        return next(config for each in self.usable(problem, device) for config in each.configs.starts(problem, device))

    def starts(self, problem: Any, device: Device) -> list[Config]:
        """Each implementation's best, then each one's second best, and so on."""
        ranks = zip_longest(*(each.configs.starts(problem, device) for each in self.usable(problem, device)))
        return [config for rank in ranks for config in rank if config is not None]

    def leading_starts(self, problem: Any, device: Device, count: int) -> list[Config]:
        """The default, and the first `count` starts of each implementation that has an estimate."""
        starts: list[Config] = []
        for each in self.usable(problem, device):
            if each.estimate or not starts:
                starts += islice(each.configs.starts(problem, device), count if each.estimate else 1)
        return starts if type(self).default is ImplementedKernel.default else [self.default(problem, device), *starts]

    def estimate(self, problem: Any, config: Config, device: Device) -> Estimate | None:
        model = self.implementation(config).estimate
        return model(problem, config, device) if model else None

    def usable(self, problem: Any, device: Device) -> list[Implementation]:
        """In the order in which they are asked for the default."""
        return [each for each in self.implementations.values() if each.configs.space(device)]

    def code(self, problem: Any, config: Config) -> Sequence[object]:
        return (self.implementation(config).launch,)

    def describe_parameters(self, implementation: str) -> Mapping[str, str]:
        found = self.implementations.get(implementation)
        return found.descriptions if found else {}

    def run_on_hardware(self, implementation: str, target: str) -> bool:
        return target in self.implementations[implementation].ran_on
