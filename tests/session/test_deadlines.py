"""What a test or an application can count on while its device is slow or away."""

import time

import numpy as np
import pytest

from delegate import Delegate, DeviceError, FallbackWarning, Session
from tests.planner.devices import chain
from tests.server.samples import X, relu_file

pytestmark = pytest.mark.filterwarnings("ignore::delegate.FallbackWarning")
THREE_PARTITIONS, ROW = chain("RELU", "TANH", "RELU", "TANH", "RELU"), X[np.newaxis]


def test_require_full_lets_no_run_fall_back(accelerator):
    accelerator.fail("execute", call=1)
    with Delegate(accelerator.address, require_full=True) as npu:
        session = Session(relu_file(), npu)
        with pytest.raises(DeviceError, match="OP_FAILED"):
            session.run(X)
        assert session.run(X)["y"].tolist() == X.clip(0).tolist()
    assert not session.fallbacks


def test_the_run_after_a_restart_is_on_the_device(accelerator):
    with Delegate(accelerator.address) as npu:
        session = Session(relu_file(), npu)
        for _ in range(3):
            accelerator.crash()
            for _ in range(5):
                with pytest.warns(FallbackWarning):
                    session.run(X)
            accelerator.restart()
            before = len(session.fallbacks), len(accelerator.calls("execute")) + 1
            session.run(X)
            assert (len(session.fallbacks), len(accelerator.calls("execute"))) == before


def test_waiting_for_the_device(accelerator):
    with Delegate(accelerator.address) as npu:
        accelerator.crash()
        with pytest.raises(DeviceError, match=r"did not come back within 0\.2 s"):
            npu.wait_for_device(0.2)
        accelerator.restart()
        npu.wait_for_device()
        session = Session(relu_file(), npu)
        session.run(X)
    assert (session.fallbacks, len(accelerator.calls("execute"))) == ([], 1)


@pytest.mark.parametrize("option", ["execute_timeout", "run_timeout"])
def test_a_hang_costs_a_run_one_timeout(accelerator, option):
    accelerator.hang("execute")
    with Delegate(accelerator.address, exclude="TANH", **{option: 0.3}) as npu:
        session = Session(THREE_PARTITIONS, npu)
        got = session.run(ROW)
    np.testing.assert_array_equal(*got.values(), *Session(THREE_PARTITIONS).run(ROW).values())
    assert [event.code for event in session.fallbacks] == ["MISSED_DEADLINE_TRANSIENT"] * 3
    assert len(accelerator.calls("execute")) == 1


def test_the_deadline_of_a_run_covers_all_its_partitions(accelerator):
    accelerator.delay("execute", 0.3)
    with Delegate(accelerator.address, exclude="TANH", run_timeout=0.5, on_error="raise") as npu:
        with pytest.raises(DeviceError, match="MISSED_DEADLINE_TRANSIENT"):
            Session(THREE_PARTITIONS, npu).run(ROW)
        assert len(accelerator.calls("execute")) < 3


def test_a_waiting_caller_sleeps(accelerator):
    """Processor time, which a busy machine does not inflate."""
    accelerator.delay("execute", 0.004)
    with Delegate(accelerator.address) as npu:
        session, start, clock = Session(relu_file(), npu), time.thread_time(), time.monotonic()
        for _ in range(100):
            session.run(X)
        assert time.thread_time() - start < (time.monotonic() - clock) / 2
