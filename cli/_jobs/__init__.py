"""Submitting jobs, following them, and printing their results."""
