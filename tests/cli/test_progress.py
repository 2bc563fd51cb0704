"""What a command says while it follows a job, where standard error is no terminal."""

from types import SimpleNamespace

from warptune.cli._jobs import progress


def test_only_a_wait_that_lasts_is_told_and_that_once(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LONGEST_POLL_S", 0.001)
    reasons = [None, "next on a card", None, "next on a card", *["no worker"] * 3]
    states = [SimpleNamespace(id=1, finished=False, waiting=reason) for reason in reasons]
    later = iter([*states[1:], SimpleNamespace(finished=True)])
    progress.follow(states[:1], lambda _: next(later))
    assert capsys.readouterr().err == "Job 1 waits: no worker\n"
