"""Following a job: what a command says where standard error is no terminal, and when Ctrl-C acts."""

import signal
from types import SimpleNamespace

import pytest

from warptune.cli._jobs import progress


def test_only_a_wait_that_lasts_is_told_and_that_once(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LONGEST_POLL_S", 0.001)
    reasons = [None, "next on a card", None, "next on a card", *["no worker"] * 3]
    states = [SimpleNamespace(id=1, finished=False, waiting=reason) for reason in reasons]
    later = iter([*states[1:], SimpleNamespace(finished=True)])
    progress.follow(states[:1], lambda _: next(later))
    assert capsys.readouterr().err == "Job 1 waits: no worker\n"


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_waits_for_a_poll_unless_pressed_again(presses):
    survived = []

    @progress.ctrl_c_deferred()
    def poll(presses):
        for press in range(presses):
            signal.raise_signal(signal.SIGINT)
            survived.append(press)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            poll(presses)
        assert survived == [0]
        poll(0)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
