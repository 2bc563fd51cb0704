"""A drop-in for `triton.autotune` that checks its candidates and shares its winners."""
