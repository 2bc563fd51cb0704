"""The configs among which one call chooses: a pruned list, or a space that is too large to list."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from warptune.records import Config, Scalar
from warptune.runtime.autotuning.standalone import ConfigSpace, find_config, pruned, record_of


class Candidates:
    """`configs` is a list, or the space itself where nothing prunes it. With a `space`, they are to be searched."""

    def __init__(self, configs: Sequence[Any], space: ConfigSpace | None = None) -> None:
        self.configs, self.space = configs, space

    @classmethod
    def of(cls, tuner: Any, kwargs: dict[str, Any]) -> "Candidates":
        """`tuner.nargs` must be set, as the pruning functions read it."""
        if (space := getattr(tuner, "warptune_space", None)) is None:
            return cls(list(dict.fromkeys(tuner.prune_configs(kwargs))) or tuner.configs[:1])
        return cls(pruned(tuner, space, kwargs) or space[:1], space)

    @property
    def parameters(self) -> set[str]:
        some = self.configs[:1] if self.configs is self.space else self.configs
        return {name for config in some for name in config.kwargs}

    @cached_property
    def records(self) -> list[Config] | None:
        """The stored form of each config. None for a whole space."""
        return None if self.configs is self.space else [record_of(config) for config in self.configs]

    @property
    def parts(self) -> list[dict[str, list[Scalar]]]:
        """With `records`, what `PlainSpace` takes."""
        from warptune.tuner.search.plain import parts_of  # Optuna and SciPy are slow to load.

        return self.space.parts() if self.space and self.records is None else parts_of(self.records or ())

    def find(self, record: Config) -> Any:
        """The config with this stored form, or None."""
        return find_config(self.configs, record)

    @cached_property
    def description(self) -> list[object]:
        """For the fingerprint. A larger budget must search again."""
        listed = sorted(json.dumps(record, sort_keys=True) for record in self.records or ())
        if self.space is None:
            return [*listed]
        return [listed or self.space.parts(), self.space.trials, self.space.seconds]
