"""The base of vLLM's kernels as a `Kernel`: vLLM's own configs are the default and the baselines."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from warptune.kernels import Kernel, device_of, target_of
from warptune.kernels.engines.vllm import space
from warptune.kernels.engines.vllm.config_files import Table, nearest_entry, read_table
from warptune.kernels.engines.vllm.installed import load_kernel, package_folder
from warptune.records import Config, Device

# The baselines, named for where vLLM gets the config: the operator's folder, its own files, or its rule of thumb.
FROM_FOLDER, SHIPPED, DEFAULT = "vllm_folder", "vllm_shipped", "vllm_default"


class Adapter(Kernel):
    """Its problem is a `GemmProblem` with `m`, the batch size."""

    # The kernel's file within vLLM, its name, and the names of its arguments.
    file: ClassVar[str]
    function: ClassVar[str]
    arguments: ClassVar[str]
    parameter_descriptions = space.DESCRIPTIONS

    @abstractmethod
    def file_name(self, problem: Any, device: Device) -> str:
        """Of the config file that vLLM looks for."""

    @abstractmethod
    def rule_of_thumb(self, problem: Any, device: Device) -> Config:
        """What vLLM uses where it finds no file."""

    def run_on_hardware(self, implementation: str, target: str) -> bool | None:
        """The kernel is vLLM's, so nothing is known here of other targets."""
        return True if target == "sm_90" else None

    def shipped_folder(self) -> Path:
        return (package_folder() / self.file).with_name("configs")

    def folders(self) -> dict[str, Path]:
        """Where vLLM looks for the file, in order, by the baselines' names."""
        return {SHIPPED: self.shipped_folder()}

    def tables(self, problem: Any, device: Device) -> dict[str, Table]:
        name = self.file_name(problem, device)
        return {source: table for source, folder in self.folders().items() if (table := read_table(folder / name))}

    def vllm_configs(self, problem: Any, device: Device) -> dict[str, Config]:
        """By the baselines' names. The first is the one that vLLM would use now."""
        self.triton_kernel()  # a vLLM that cannot be tuned is refused before any job starts
        found = {source: nearest_entry(table, problem.m) for source, table in self.tables(problem, device).items()}
        return found | {DEFAULT: self.rule_of_thumb(problem, device)}

    def triton_kernel(self) -> Any:
        return load_kernel(self.file, self.function, self.arguments)

    def space(self, problem: Any, device: Device) -> dict[str, list[int]]:
        return space.parameters(problem)

    def rejects(self, problem: Any, config: Config, device: Device) -> str | None:
        return space.rejects(config, problem.dtype, target_of(device))

    def skips(self, problem: Any, config: Config, device: Device) -> bool:
        return space.skips(config, problem, target_of(device))

    def default(self, problem: Any, device: Device) -> Config:
        return self.starts(problem, device)[0]

    def starts(self, problem: Any, device: Device) -> list[Config]:
        theirs = [space.within_space(config, problem) for config in self.vllm_configs(problem, device).values()]
        return theirs + space.starts(problem)

    def baselines(self, problem: Any, *inputs: Any) -> dict[str, Callable[[], object]]:
        """vLLM's configs as they are, also where they lie outside the space."""
        out = self.output(problem, inputs[0].device)
        return {
            source: partial(self.launch, problem, config, out, *self.prepare(problem, config, *inputs))
            for source, config in self.vllm_configs(problem, device_of(inputs[0])).items()
        }

    def code(self, problem: Any, config: Config) -> Sequence[object]:
        return self.prepare, self.launch, self.triton_kernel()
