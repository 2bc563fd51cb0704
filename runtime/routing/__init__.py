"""Sends a program's call to our kernel where that is known to be faster and is built, and else to PyTorch's op."""
