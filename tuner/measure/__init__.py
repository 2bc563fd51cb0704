"""Verifying and timing configs on a device."""
