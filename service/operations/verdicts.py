"""Tells a publisher whether lookups give its result, and why not."""

from warptune.records import Device, Result
from warptune.service.operations.catalog import Catalog, is_opaque
from warptune.service.operations.lookup import choose_opaque


def verdict(catalog: Catalog, device: Device, result: Result, winners: list[Result]) -> tuple[bool, str | None]:
    """`Published.serving` and its note. `winners` are those of the result's problem and device."""
    if not result.eligible:
        return False, "it is not eligible, so lookups pass it over"
    origin = result.provenance
    if winners == [result] and origin.device == device:  # It has no rival, and its legality has just been checked.
        return True, None

    def served(triton: str | None, fingerprints: list[str] | None) -> Result | None:
        if is_opaque(result.kernel):
            return choose_opaque(winners, catalog.standing(), triton, fingerprints)[0]
        kernel = catalog.get(result.kernel)
        from warptune.kernels.core.problems import parse_problem
        from warptune.kernels.lookup.rank import choose

        return choose(kernel, parse_problem(kernel, result.problem), device, winners, triton, fingerprints).result

    rival = served(origin.triton, [origin.fingerprint])
    if result not in winners and (rival is None or _version(rival) != _version(result)):
        return False, "a result whose config is no longer legal holds its place: tune the problem again"
    if rival is None:
        return False, f"its config is not legal on {result.device} as this service knows it"
    if rival != result:
        who = "this service measured" if rival.source == "tuned" else "was measured no earlier"
        return False, f"a result that {who} stands"
    if not is_opaque(result.kernel) and served(None, None) != result:
        return False, f"it answers only callers with Triton {origin.triton} and its fingerprint"
    if result.source != "tuned" and any(winner.source == "tuned" for winner in winners):
        return True, "it answers ahead of a result that this service measured, which is stale or no longer legal"
    return True, None


def _version(result: Result) -> tuple[str, str]:
    return result.provenance.triton, result.provenance.fingerprint
