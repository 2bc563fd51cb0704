"""Which configs a lookup must not give, because a trial found them wrong."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from warptune._format import format_fields
from warptune.errors import InvalidInput
from warptune.kernels.core.problems import parse_problem, problem_fields
from warptune.kernels.core.space import Space, config_key
from warptune.kernels.lookup.query import AnyQuery, Query, Version
from warptune.kernels.lookup.store import Store
from warptune.records import Config, WrongConfig, device_key


class NothingLeft(InvalidInput):
    """Every legal config was found wrong for the problem."""


class Withheld:
    """For one lookup. What any store knows holds against the results of all.

    A finding holds on every device of its target and under every Triton, until the kernel's code changes. Only a
    fresh result for the same problem outweighs one from another device or Triton.
    """

    def __init__(self, query: AnyQuery, stores: Sequence[Store]) -> None:
        self._query, self._stores = query, stores
        self._by_sizes: dict[tuple[int, ...], dict[str, list[WrongConfig]]] = {}

    def __contains__(self, config: Config) -> bool:
        """For a config that no result vouches for on this problem."""
        return any(self._findings(self._query.sizes, config))

    def bars(self, config: Config, sizes: Mapping[str, int], version: Version) -> bool:
        """Whether a result of the family is wrong for its own problem, or for the one that is asked."""
        if sizes != self._query.sizes and config in self:
            return True
        for found in self._findings(sizes, config, version.fingerprint):
            same_version = found.fingerprint == version.fingerprint and found.triton in (None, version.triton)
            same_device = device_key(found.device) == device_key(self._query.device.name)
            if (same_version and same_device) or not self._query.is_fresh(version, config):
                return True
        return False

    def certain(self) -> list[Config]:
        """Those that no new result on this device could bring back."""
        query = self._query
        return [
            config
            for key, findings in self._of_problem(query.sizes).items()
            for found in findings
            if (config := query.legal(key)) is not None
            and device_key(found.device) == device_key(query.device.name)
            and query.is_fresh(Version(found.triton or "", found.fingerprint), config)
        ]

    def default(self) -> Config:
        """The kernel's default, or else the legal config most like it that was not found wrong."""
        query = self._query
        if (config := query.default()) not in self or not isinstance(query, Query):
            return config
        try:
            return _SpaceWithout(query, self).default()
        except InvalidInput:
            example = next(self._findings(query.sizes, config))
            raise NothingLeft(
                f"no config of {query.kernel_name} is left for {format_fields(query.fields)} on {query.device.name}: "
                f"every legal one was found wrong. Mend the kernel, and tune again. With {format_fields(config)}: "
                f"{example.detail}",
                "problem",
            ) from None

    def _findings(self, sizes: Mapping[str, int], config: Config, measured_by: str = "") -> Iterator[WrongConfig]:
        """Those against the caller's code, or against the fingerprint that a result was measured by."""
        by_config = self._of_problem(sizes)
        for found in by_config.get(config_key(config), ()) if by_config else ():
            # With no Triton version it is from 0.1.0, whose fingerprints cannot be compared with today's.
            if found.triton is None or found.fingerprint == measured_by or self._query.runs(found.fingerprint, config):
                yield found

    def _of_problem(self, sizes: Mapping[str, int]) -> dict[str, list[WrongConfig]]:
        """By their configs' keys, in today's form."""
        if not isinstance(query := self._query, Query):
            return {}
        if (key := tuple(sizes.values())) not in self._by_sizes:
            kept = self._by_sizes.setdefault(key, {})
            fields = query.fields | dict(sizes)
            for found in (each for store in self._stores for each in store.wrong_configs(query, sizes)):
                with suppress(InvalidInput):  # It names a field or an epilogue that this process does not have.
                    if found.target == query.device.target and (
                        found.problem == fields or problem_fields(parse_problem(query.kernel, found.problem)) == fields
                    ):
                        kept.setdefault(config_key(query.space.upgraded(found.config)), []).append(found)
        return self._by_sizes[key]


class _SpaceWithout(Space):
    def __init__(self, query: Query, withheld: Withheld) -> None:
        super().__init__(query.kernel, query.problem, query.device)
        self._withheld = withheld

    def rejects_member(self, config: Config) -> str | None:
        return super().rejects_member(config) or ("it was found wrong" if config in self._withheld else None)
