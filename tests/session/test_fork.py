"""A real fork, in a process of its own so that pytest is not forked with it."""

import subprocess
import sys

import grpc
import pytest
from packaging.version import Version

from tests.support.data import ROOT

PROGRAM = """
import os, sys
from delegate import ConfigError, Delegate, DelegateError, Session
from tests.server.samples import X, relu_file

with Delegate(on_error="raise") as npu, Session(relu_file(), npu) as session:
    if (child := os.fork()) == 0:
        try:
            session.run(X)
        except DelegateError as error:
            print(error)
        try:
            with Delegate(npu.address, on_error="raise") as own:
                print(Session(relu_file(), own).run(X)["y"].tolist())
        except ConfigError as error:
            print(str(error).partition("; ")[2])
        sys.exit()  # through both `with` blocks, and every exit handler
    print(os.waitpid(child, 0)[1], session.run(X)["y"].tolist())
"""


@pytest.mark.slow
def test_a_child_is_told_to_make_its_own_delegate_and_leaves_the_parents_alone():
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=300, check=True
    )
    assert done.stdout.splitlines() == [
        "a Delegate cannot be used after fork; create one in the new process",
        "[0.0, 0.0, 0.5, 2.0]"
        if Version(grpc.__version__) >= Version("1.82")
        else 'start workers with "spawn", or install grpcio 1.82 or later',
        "0 [0.0, 0.0, 0.5, 2.0]",
    ]
