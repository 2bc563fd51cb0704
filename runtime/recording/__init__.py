"""Saves a program's autotuned calls, and rebuilds and tunes them in a worker's children."""
