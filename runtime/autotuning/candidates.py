"""The configs among which one call chooses: a pruned list, or a space that is too large to list."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from warptune.errors import InvalidInput
from warptune.records import Config, Scalar
from warptune.runtime.autotuning.standalone import ConfigSpace, Nameless, pruned, record_of

_MOST_PRUNED = 1_000_000


class Candidates:
    """`configs` is a list, or the space itself where nothing prunes it. With a `space`, they are to be searched."""

    def __init__(self, configs: Sequence[Any], space: ConfigSpace | None = None) -> None:
        self.configs, self.space = configs, space

    @classmethod
    def of(cls, tuner: Any, kwargs: dict[str, Any]) -> "Candidates":
        """`tuner.nargs` must be set, as the pruning functions read it."""
        if (space := getattr(tuner, "warptune_space", None)) is None:
            return cls(list(dict.fromkeys(tuner.prune_configs(kwargs))) or tuner.configs[:1])
        if (tuner.early_config_prune or tuner.perf_model) and len(space) > _MOST_PRUNED:
            limit = f"a space with prune_configs_by is listed, so it may have {_MOST_PRUNED:,} configs"
            raise InvalidInput(f"{limit}, and that of {tuner.base_fn.__name__} has {len(space):,}", "space")
        try:
            space.parts()
        except Nameless as reason:
            raise InvalidInput(f"space: {reason}", "space") from None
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
        return self.space.find(record) if self.space and self.records is None else self._listed.get(_key(record))

    @cached_property
    def _listed(self) -> dict[frozenset[object], Any]:
        return dict(zip(map(_key, reversed(self.records or ())), reversed(self.configs), strict=True))

    @cached_property
    def description(self) -> list[object]:
        """For the fingerprint. A larger budget must search again."""
        listed = sorted(json.dumps(record, sort_keys=True) for record in self.records or ())
        if self.space is None:
            return [*listed]
        return [listed or self.space.parts(), self.space.trials, self.space.seconds]


def _key(record: Config) -> frozenset[object]:
    return frozenset(record.items())
