"""The scaled and grouped matmul for any target, in plain Triton."""
