"""For tests of the order that holds without a cost model, which use `matmul` for its rich space."""

import pytest

from warptune.kernels.lookup import query, rank


@pytest.fixture
def no_estimates(monkeypatch):
    for module in query, rank:
        monkeypatch.setattr(module, "has_estimate", lambda kernel: False)
