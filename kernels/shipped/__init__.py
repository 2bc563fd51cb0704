"""The recorded jobs that ship with the package. `benchmarks/ship.py` writes them."""
