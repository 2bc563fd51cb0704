"""The matmul for one or two rows, which uses no tensor cores."""
