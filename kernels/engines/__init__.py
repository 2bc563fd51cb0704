"""Inference engines whose own Triton kernels can be tuned."""
