"""The matmul for any target, in plain Triton."""
