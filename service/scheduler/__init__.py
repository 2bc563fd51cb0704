"""Runs a database's queued jobs on a pool of workers."""

from warptune.service.scheduler.loop import Scheduler

__all__ = ["Scheduler"]
