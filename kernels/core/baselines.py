"""Which of PyTorch's calls take a problem."""

from collections.abc import Callable, Mapping

Baseline = Callable[[], object]


def accepted(calls: Mapping[str, Baseline]) -> dict[str, Baseline]:
    """PyTorch's rules for sizes and cards change with each release, so it is asked."""
    return {name: call for name, call in calls.items() if _runs(call)}


def _runs(call: Baseline) -> bool:
    try:
        call()
    except (RuntimeError, ValueError):
        return False
    return True
