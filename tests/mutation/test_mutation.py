"""A short round of mutation. `python -m tests.mutation.campaign` runs longer ones."""

import json
import random
import subprocess
import sys
from contextlib import ExitStack

import pytest

from delegate.runtime import Program
from tests.mutation import campaign
from tests.support.data import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "count", "reached"),
    [("tflite", 300, ("ran", "ModelError")), ("requests", 200, ("executed", "BAD_DATA"))],
)
def test_a_short_round_finds_nothing(kind, count, reached):
    command = [sys.executable, "-m", "tests.mutation.campaign", kind, str(count)]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    report = json.loads(done.stdout)
    assert report["finds"] == {}
    assert min(report["outcomes"][outcome] for outcome in reached) > count / 10


def test_a_bug_in_the_executor_would_be_found(monkeypatch):
    monkeypatch.setattr(Program, "run", lambda *_: [][0])
    with pytest.raises(IndexError):
        [campaign.try_file(campaign.tflite_mutant, random.Random(seed)) for seed in range(50)]


def test_a_bug_in_a_server_would_be_found(accelerator):
    accelerator.fail("execute", "OP_FAILED", message="the device raised IndexError")
    with ExitStack() as stack:
        attempt = campaign.Requests(accelerator.address, stack)
        with pytest.raises(AssertionError, match="IndexError"):
            [attempt(random.Random(seed)) for seed in range(50)]
