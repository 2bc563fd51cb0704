import torch

from warptune.kernels.common import split_k


def test_captured_launches_never_share_a_counter_even_after_the_reserve_is_spent(monkeypatch):
    cpu, reserve = torch.device("cpu"), torch.zeros(256, dtype=torch.int32)
    monkeypatch.setattr(split_k, "_reserves", {cpu: reserve})
    wanted = [1, 33, 500, 96, 64, 7]
    given = [split_k._counters_of_graph(count, cpu) for count in wanted]
    for count, each in zip(wanted, given, strict=True):
        assert len(each) >= count
        assert not each.any()
        each += 1
    assert [each._base is reserve for each in given] == [True, True, False, True, True, False]
