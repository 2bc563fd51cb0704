"""A stand-in for vLLM, written for the tests: kernels of our own with its arguments, at its paths."""

raise ImportError("the adapters must not import vLLM: the real one is slow to import, and asks the GPU's driver")
