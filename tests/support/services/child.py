"""A Python that runs functions for a test. One process cannot both interpret Triton and compile it."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager


def _start(environment):
    os.environ.update(environment)


def _seeded(function, *arguments):
    import pytest
    import torch

    torch.manual_seed(0)
    try:
        return function(*arguments)
    except pytest.fail.Exception as failure:  # It cannot be pickled.
        raise AssertionError(str(failure)) from failure


@contextmanager
def child_python(**environment):
    """Yields `run(function, *arguments)`. The function must live in `support`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (environment,)) as child:
        yield lambda function, *arguments: child.submit(_seeded, function, *arguments).result()
