"""`cache_dir`: what is reused, what is not, and what a bad folder or entry does."""

import os
import subprocess
import sys

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, Device, DeviceError, FallbackWarning, Session
from delegate.testing import ModelBuilder
from tests.planner.devices import Picky, chain

WRITER = """
import sys
from accelerator_server import SimulatedDevice
from delegate import Delegate, Session
npu = Delegate(SimulatedDevice(sys.argv[1]), cache_dir=sys.argv[2])
Session(sys.argv[3], npu)
"""


def model(last_weight=1):
    b, weights = ModelBuilder(), np.ones((40, 40), np.float32)
    weights[-1, -1] = last_weight
    y = b.op("FULLY_CONNECTED", b.input("x", [None, 40]), weights)
    return b.build(b.op("HARD_SWISH", y))


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "new" / "cache"


@pytest.fixture
def load(mocker, profile, cache):
    """Makes a session, and returns the number of queries that it took, and its plan."""

    def load(source=None, *, device=None, keys=None, shapes=None, **options):
        device = device or SimulatedDevice(profile(without=["HARD_SWISH"], **keys or {}))
        spy = mocker.Mock(spec=Device, wraps=device)
        with Delegate(spy, **{"cache_dir": cache, **options}) as npu:
            plan = Session(source or model(), npu, input_shapes=shapes).plan
        return spy.supported_operations.call_count, plan.to_dict()

    return load


def test_a_second_session_makes_no_query(load):
    queries, plan = load(cache_dir=None)
    assert queries > 1
    assert load()[1] == plan
    assert load(execute_timeout=1) == (0, plan)


@pytest.mark.parametrize("limit", [{"room": 2}, {"refuses": lambda model, o: o.op == "RELU"}])
def test_a_device_that_accepts_more_than_it_did_is_noticed(load, limit):
    relus = chain(*["RELU"] * 5)
    _, narrow = load(relus, device=Picky(**limit))
    _, wide = load(relus, device=Picky())
    assert (len(wide["partitions"]), narrow != wide) == (1, True)


def test_a_scripted_refusal_does_not_outlive_its_script(accelerator, cache):
    accelerator.refuse("TANH")
    with Delegate(accelerator.address, cache_dir=cache) as npu:
        assert not Session(chain("TANH"), npu).plan.partitions
        accelerator.heal()
        assert Session(chain("TANH"), npu).plan.partitions


def test_a_plan_that_is_not_prepared_is_not_taken_from_the_cache(accelerator, cache):
    with Delegate(accelerator.address, cache_dir=cache) as npu:
        Session(chain("TANH"), npu)
        accelerator.refuse("TANH")
        assert not npu.plan(chain("TANH")).partitions


def test_another_version_of_the_driver_is_asked_again(load, mocker):
    load()
    mocker.patch("accelerator_server.simulator.device.VERSION", "9.9")
    assert load()[0]


@pytest.mark.parametrize(("limit", "most"), [("MAX_ENTRIES", 3), ("MAX_BYTES", 300)])
def test_the_entries_used_least_recently_are_evicted(load, cache, mocker, limit, most):
    mocker.patch(f"delegate.cache_folder.{limit}", most)
    load(chain("RELU"))
    (cache / "notes.json").write_text("mine")
    for op in ("TANH", "ABS", "NEG", "EXP", "SIN"):
        for path in cache.iterdir():  # file times are too coarse to tell these steps apart
            os.utime(path, (0, path.stat().st_mtime - 10))
        assert load(chain("RELU"))[0] == 0
        assert load(chain(op))[0]
    assert len(list(cache.iterdir())) == 4
    assert (cache / "notes.json").read_text() == "mine"
    assert (load(chain("SIN"))[0], load(chain("TANH"))[0]) == (0, 1)


@pytest.mark.parametrize(
    "change",
    [
        {"source": model(last_weight=2)},
        {"keys": {"max_rank": 3}},
        {"keys": {"description": "new firmware"}},
        {"shapes": {"x": [3, 40]}},
        {"allow_fp16": True},
        {"preference": "low_power"},
        {"exclude": [0]},
    ],
)
def test_any_change_asks_again(load, change):
    load()
    queries, plan = load(**change)
    assert queries
    assert plan == load(cache_dir=None, **change)[1]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: b"\xff" + content,
        lambda content: b'{"answer":' + b"[" * 100_000,
        lambda content: b'{"format_version": 0}',
        lambda content: content.replace(b"[]", b'[{"code":"op","message":"no"}]'),
    ],
)
def test_a_damaged_entry_is_rebuilt(load, cache, damage):
    _, plan = load()
    for path in cache.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    queries, again = load()
    assert queries
    assert again == plan
    assert load() == (0, plan)


def test_what_cannot_be_written_is_skipped(load, cache, tmp_path):
    _, plan = load()
    entries = sorted(cache.iterdir())
    for path in entries:
        path.unlink()
        path.mkdir()
    assert load()[1] == plan
    assert sorted(cache.iterdir()) == entries
    (tmp_path / "file").touch()
    assert load(cache_dir=tmp_path / "file" / "cache")[1] == plan


@pytest.mark.parametrize("on_error", ["fallback", "raise"])
def test_a_stale_entry_is_replaced_without_a_failure(accelerator, cache, on_error):
    with Delegate(accelerator.address, cache_dir=cache, on_error=on_error) as npu:
        Session(chain("RELU", "TANH"), npu)
        accelerator.refuse("TANH")
        session = Session(chain("RELU", "TANH"), npu)
        assert [node.placement for node in session.plan.nodes] == ["device", "cpu"]
        assert not session.fallbacks


def test_a_failure_is_not_kept(load, mocker):
    broken = mocker.Mock(spec=Device, wraps=SimulatedDevice())
    broken.supported_operations.side_effect = DeviceError("OP_FAILED")
    with pytest.warns(FallbackWarning):
        assert not load(device=broken)[1]["partitions"]
    assert load(device=SimulatedDevice())[1]["partitions"]


@pytest.mark.slow
def test_processes_share_a_folder(load, cache, profile, tmp_path):
    (path := tmp_path / "m.tflite").write_bytes(model())
    command = [sys.executable, "-c", WRITER, profile(without=["HARD_SWISH"]), cache, path]
    writers = [subprocess.Popen(command, env={**os.environ, "PYTHONHASHSEED": s}) for s in "12"]
    assert [writer.wait(120) for writer in writers] == [0, 0]
    assert {entry.suffix for entry in cache.iterdir()} == {".json"}
    assert load()[0] == 0
