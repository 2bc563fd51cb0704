"""Attention for any target, and for decode, in plain Triton."""
