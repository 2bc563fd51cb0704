"""The parts that the built-in kernels share. Internal."""
