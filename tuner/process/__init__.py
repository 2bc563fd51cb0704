"""The worker's process, and the children that compile and run its candidates."""
