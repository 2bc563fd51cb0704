"""What Triton's own pipelining of a loop takes of shared memory."""

from warptune.kernels.core.targets import Target


def stages_held(target: Target, num_stages: int) -> float:
    """At most so many times the bytes that one step loads, on any Triton."""
    if target.name == "gfx950" and num_stages > 1:  # newer Tritons copy straight into padded stages
        return num_stages * 1.125
    if target.backend == "hip":  # one stage is in registers
        return max(1, num_stages - 1)
    return num_stages
