"""Search, compile, verify, time. Internal."""
