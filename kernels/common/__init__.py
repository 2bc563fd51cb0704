"""The device code that the built-in kernels share, with its host side."""
