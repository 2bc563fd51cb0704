"""The pools of workers that the scheduler draws on: this machine's GPUs, or a Ray cluster's."""
