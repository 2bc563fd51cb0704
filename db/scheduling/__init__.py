"""The queue of tasks, and the one process that schedules them."""
