"""The `Kernel` interface, and what holds for any kernel: spaces, problems, targets and fingerprints."""
