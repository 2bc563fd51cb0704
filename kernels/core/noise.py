"""The noise rule: when one measured time counts as faster than another."""

NOISE_FLOOR = 0.005


def clearly_faster(time_us: float, other_us: float, standard_error: float) -> bool:
    """By more than two standard errors of their relative difference, and by more than the floor."""
    return time_us * (1 + max(NOISE_FLOOR, 2 * standard_error)) < other_us
