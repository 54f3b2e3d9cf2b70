"""When a caller spins, on a clock of the test's own."""

from types import SimpleNamespace

import pytest

from delegate.client import spinning


@pytest.fixture
def wait(monkeypatch):
    """Makes one wait, with that share of a core if it spins. Tells whether it did."""
    clock = SimpleNamespace(now=1.0, cpu=0.0)
    fake = SimpleNamespace(monotonic=lambda: clock.now, thread_time=lambda: clock.cpu)
    monkeypatch.setattr(spinning, "time", fake)
    policy = spinning.Spinning(allowed=True)

    def wait(seconds=0.001, share=0.9, alone=True):
        spun = min(max(policy.begin(alone) - clock.now, 0), seconds)
        clock.now, clock.cpu = clock.now + seconds, clock.cpu + spun * share
        policy.end()
        return spun > 0

    return wait


def test_only_a_lone_caller_spins_and_only_after_a_quick_answer(wait):
    assert [wait(), wait(), wait(alone=False), wait()] == [False, True, False, True]
    assert [wait(0.1), wait(0.1), wait(), wait()] == [True, False, False, True]


def test_a_busy_machine_is_tried_seldom_and_an_idle_one_soon_again(wait):
    assert 5 < sum(wait(share=0.2) for _ in range(1000)) < 20
    later = [wait() for _ in range(200)]
    assert all(later[130:])
