"""Device code that the row-wise kernels share."""
