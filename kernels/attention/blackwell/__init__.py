"""Attention for Blackwell, in Gluon. Compiled, not run on hardware."""
