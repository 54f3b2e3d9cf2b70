"""Android's vectors pass, and the runner tells a pass from a failure."""

import gzip
import json
import subprocess
import sys

import numpy as np
import pytest

from delegate import Delegate
from tests.conformance.nnapi import outcomes
from tests.conformance.vectors import mismatch
from tests.support.data import ROOT, data_file

KNOWN_FAILURES = {}
"""The cause of each core vector that fails, by name."""

UNMAPPED = (
    *(
        "BOX_WITH_NMS_LIMIT of this kind",
        "GENERATE_PROPOSALS",
        "HEATMAP_MAX_KEYPOINT",
        "LSH_PROJECTION",
    ),
    *("RANDOM_MULTINOMIAL", "ROI_ALIGN with unequal sampling", "ROI_POOLING"),
)


@pytest.mark.slow
def test_the_core_vectors_pass_but_for_the_known_failures(address):
    results = list(outcomes(data_file("nnapi-vectors/core.jsonl.gz"), address))
    assert len(results) == 3139
    assert {name: cause for name, cause in results if cause is not None} == KNOWN_FAILURES


@pytest.mark.slow
def test_the_other_vectors_fail_only_for_want_of_a_mapping(address):
    causes = {cause for _, cause in outcomes(data_file("nnapi-vectors/rest.jsonl.gz"), address)}
    assert causes == {None, *(f"{op} has no mapping" for op in UNMAPPED)}


def tensor(role, data, kind="FLOAT32", **keys):
    return {"type": f"TENSOR_{kind}", "shape": [len(data)], "role": role, "data": data, **keys}


def vector(name, op, *operands):
    """One operation, whose output is the last operand."""
    *inputs, output = range(len(operands))
    return {
        "name": name,
        "relaxed": False,
        "operands": operands,
        "operations": [{"op": op, "inputs": inputs, "outputs": [output]}],
        "inputs": [i for i in inputs if operands[i]["role"] == "input"],
        "outputs": [output],
    }


def write(folder, *cases):
    path = folder / "vectors.jsonl.gz"
    path.write_bytes(gzip.compress("\n".join(map(json.dumps, cases)).encode()))
    return path


def run_command(path):
    command = [sys.executable, "-m", "tests.conformance.nnapi", path]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)


X, Y = tensor("input", [-1, 2]), tensor("output", [0, 2])


@pytest.mark.slow
def test_the_command_lists_each_failure_and_counts(tmp_path):
    done = run_command(
        write(
            tmp_path,
            vector("wrong", "ABS", X, Y),
            vector("unmapped", "ROI_POOLING", X, Y),
            vector("mistyped", "LOGICAL_NOT", X, Y),
            {},
            vector("right", "RELU", X, Y),
        )
    )
    assert done.stdout.splitlines() == [
        "wrong: output 0 is wrong in 1 of 2 elements: element 0 is 1.0, not 0.0",
        "unmapped: ROI_POOLING has no mapping",
        "mistyped: refused: there is no LOGICAL_NOT from (float32) to (float32)",
        "line 4: cannot be translated: KeyError: 'name'",
        "1 passed, 4 failed",
    ]
    assert (done.returncode, done.stderr) == (1, "")


@pytest.mark.slow
def test_the_command_names_a_file_that_it_cannot_read(tmp_path):
    path = tmp_path / "plain.jsonl"
    path.write_text("{}")
    done = run_command(path)
    assert (done.returncode, done.stdout) == (2, "")
    assert f"cannot read {path}: Not a gzipped file" in done.stderr


def test_a_case_that_the_device_refuses_fails(tmp_path, profile):
    path = write(tmp_path, vector("relu", "RELU", X, Y))
    with Delegate(profile(without=["RELU"])) as small:
        ((_, cause),) = outcomes(path, small.address)
    assert cause == "small has no RELU [BAD_DATA]"


def test_axes_to_squeeze_may_arrive_as_an_input(tmp_path, address):
    x, y = X | {"shape": [1, 2, 1]}, tensor("output", [-1, 2], shape=[1, 2])
    path = write(
        tmp_path,
        vector("last", "SQUEEZE", x, tensor("input", [-1], "INT32"), y),
        vector("first", "SQUEEZE", x, tensor("input", [0], "INT32"), y),
    )
    assert dict(outcomes(path, address)) == {
        "last": None,
        "first": "output 0 is float32[2, 1], not float32[1, 2]",
    }


@pytest.mark.parametrize(
    ("kind", "dtype", "relaxed", "wanted", "near", "far"),
    [
        ("FLOAT32", "float32", False, 0, 0.9e-5, 1.1e-5),
        ("FLOAT32", "float32", False, 2**23, 2**23 + 5, 2**23 + 6),
        ("FLOAT32", "float32", False, np.inf, np.inf, 3e38),
        ("FLOAT32", "float32", False, 1, 1, np.nan),
        ("FLOAT32", "float32", True, 0, 0.0048, 0.0049),
        ("FLOAT16", "float16", False, 1024, 1029, 1030),
        ("QUANT8_ASYMM", "uint8", True, 0, 1, 255),
        ("INT32", "int32", False, 7, 6, 9),
        ("BOOL8", "bool", False, True, True, False),
    ],
)
def test_tolerances(kind, dtype, relaxed, wanted, near, far):
    operand = tensor("output", [wanted], kind)
    assert mismatch(np.array([near], dtype), operand, relaxed) is None
    assert "is wrong in 1 of 1" in mismatch(np.array([far], dtype), operand, relaxed)
