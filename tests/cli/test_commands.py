"""`delegate run`, `explain`, `estimate` and `devices`. A traceback fails a test."""

import inspect
import io
import json
import os
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from accelerator_server import SimulatedDevice, serve
from delegate import Delegate, InputError, TensorInfo, __version__
from delegate.data import arrays
from delegate.data.images import ImageReader
from delegate.testing import ModelBuilder
from tests.server.samples import relu_file

A, B = np.array([[1, -2]], np.float32), np.array([[10, 20]], np.float32)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """`m.tflite` computes sum = a + relu(b) and file = tanh(sum)."""
    monkeypatch.chdir(tmp_path)
    builder = ModelBuilder()
    a, b = builder.input("a", [None, 2]), builder.input("b=c", [1, 2])
    total = builder.op("ADD", a, builder.op("RELU", b, name="relu"), name="sum")
    Path("m.tflite").write_bytes(builder.build(total, builder.op("TANH", total, name="file")))
    Path("cut.tflite").write_bytes(relu_file()[:-40])
    Path("empty").touch()
    Path("text").write_text("1, 2, 3, 4, 5, 6\n")
    singles = {"a": A, "b": B, "k=v": A, "big": A.astype(">f4"), "f8": A.astype(float), "1d": A[0]}
    for name, array in singles.items():
        np.save(name, array)
    np.save("objects", np.array([None]), allow_pickle=True)
    np.savez("named", **{"b=c": B, "a": A})
    np.savez_compressed("ordered", A, B)
    np.savez("other", z=A)


def saved(name="out.npz"):
    with np.load(name) as archive:
        return dict(archive)


@pytest.mark.parametrize(
    "entries",
    [
        "a.npy b.npy",
        "b=c=b.npy a=a.npy",
        "b.npy a=a.npy",
        "k=v.npy b.npy",
        "a=k=v.npy b.npy",
        "big.npy b.npy",
        "named.npz",
        "ordered.npz",
        "a=named.npz b.npy",
        "a=other.npz b.npy",
    ],
)
def test_forms_of_input(cli, address, entries):
    inputs = [f"--input={entry}" for entry in entries.split()]
    status, out, err = cli(
        "run m.tflite --output out.npz --require-full --device", address, *inputs
    )
    assert (status, "random" in err) == (0, False)
    assert out.startswith("sum: float32[1, 2]\n[[11. 18.]]\nfile: ")
    assert list(saved()) == ["sum", "file"]
    assert saved()["sum"].tolist() == [[11, 18]]


def test_random_input_is_seeded_and_announced(cli):
    first, again, other = (cli(f"run m.tflite --device cpu --seed {seed}") for seed in (0, 0, 1))
    assert first == again
    assert first[1] != other[1]
    assert "random input with seed 1" in other[2]


def test_shape(cli):
    assert "sum: float32[5, 2]" in cli("run m.tflite --device CPU --shape a=5x2")[1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("gone.tflite", "gone.tflite: cannot read it"),
        ("empty", "empty: the file is empty"),
        ("cut.tflite", "cut.tflite: the TFLite file is cut short"),
        ("text", "text: it is not a TFLite model"),
        ("m.tflite --input z=a.npy --input b.npy", 'no input "z"; expected "a", "b=c"'),
        ("m.tflite --input other.npz", 'no input "z"'),
        ("m.tflite --input a.npy", 'not given: "b=c" (float32[1, 2])'),
        ("m.tflite --input a.npy --input 1d.npy", "expected float32[1, 2], but got float32[2]"),
        ("m.tflite --input a.npy --input f8.npy", "expected float32[1, 2], but got float64[1, 2]"),
        ("m.tflite --input a.npy --input ordered.npz", "expected 2 inputs"),
        ("m.tflite --input a=a.npy --input named.npz", '"a" is given twice'),
        ("m.tflite --input a=ordered.npz", 'ordered.npz holds no "a"'),
        ("m.tflite --input gone.npy", "gone.npy: cannot read it"),
        ("m.tflite --input .", ".: cannot read it"),
        ("m.tflite --input empty", "empty: it is not a whole .npy"),
        ("m.tflite --input text", "text: it is not a whole .npy"),
        ("m.tflite --input objects.npy", "objects.npy: it is not a whole .npy"),
        ("m.tflite --shape a=2xx", "expected NAME=2x32x32x3"),
        ("m.tflite --shape z=2", 'no input "z"'),
        ("m.tflite --shape a=2", "needs 2 whole numbers"),
        ("m.tflite --shape a=99999999999x2", "above the limit"),
        ("m.tflite --signature s", 'no signature "s"'),
        ("m.tflite --output no/out.npz", "no/out.npz: cannot write it"),
        ("m.tflite --output .", "it is not a file"),
        ("m.tflite --exclude RELLU", 'did you mean "RELU"'),
        ("m.tflite --exclude 3", "has no node 3"),
        pytest.param("m.tflite --exclude " + "9" * 5000, "exclude", id="a vast id"),
        ("m.tflite --max-partitions -1", "max_partitions"),
        ("m.tflite --execute-timeout nan", "execute_timeout"),
        ("m.tflite --device-name other", 'no device "other"'),
        ("m.tflite --device http://localhost", "not an address"),
    ],
)
def test_bad_input_is_status_2(cli, address, arguments, words):
    status, out, err = cli(f"run --device {address} {arguments}")
    assert (status, out) == (2, "")
    assert err.splitlines()[-1].startswith("error: ")
    assert words in err


def read(entries, names):
    float32 = np.dtype(np.float32)
    inputs = [
        TensorInfo(name=name, dtype=float32, shape=(1, 2), quantization=None) for name in names
    ]
    return arrays.read_inputs(entries, inputs, ImageReader())


@pytest.mark.parametrize("name", ["a.npy", "named.npz", "ordered.npz"])
def test_damaged_input_files_are_read_or_refused(name):
    whole, rng, outcomes = Path(name).read_bytes(), np.random.default_rng(0), Counter()
    for turn in range(400):
        content = bytearray(whole)
        content[rng.integers(len(whole))] = rng.choice(list(b"\0\1\x0c\x0e\xff9-,()[{'b\\"))
        Path("damaged").write_bytes(content if turn % 4 else whole[: rng.integers(len(whole))])
        try:
            outcomes[type(read(["damaged"], ["a", "b=c"]))] += 1
        except InputError:
            outcomes[InputError] += 1
    assert outcomes.keys() == {dict, InputError}


@pytest.mark.parametrize("shape", [(2**40,), (2**70,), (2**40, 2**40)])
def test_an_input_file_that_claims_a_vast_shape(shape):
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    Path("vast.npy").write_bytes(header.getvalue())
    with pytest.raises(InputError, match=r"vast\.npy"):
        read(["vast.npy"], ["a"])


def test_a_failed_write_leaves_the_old_output(cli, mocker):
    cli("run m.tflite --device cpu --seed 1 --output out.npz")
    old = Path("out.npz").read_bytes()
    before = set(Path().iterdir())
    mocker.patch("numpy.save", side_effect=[None, OSError(28, "No space left on device")])
    status, _, err = cli("run m.tflite --device cpu --output out.npz")
    assert (status, "No space left" in err) == (2, True)
    assert (Path("out.npz").read_bytes(), set(Path().iterdir())) == (old, before)


@pytest.mark.parametrize("name", ["a\0b", "n" * 70_000], ids=["null", "long"])
def test_an_output_name_that_an_archive_cannot_hold(cli, name):
    Path("odd.tflite").write_bytes(relu_file(name=name))
    status, _, err = cli("run odd.tflite --device cpu --output out.npz")
    assert (status, "cannot hold" in err, Path("out.npz").exists()) == (2, True, False)


def test_explain_as_json(cli, address):
    status, out, err = cli("explain m.tflite --json --exclude tanh --device", address)
    plan = json.loads(out)
    assert (status, err, plan["format_version"], plan["device"]) == (0, "", 1, "reference")
    keys = ("id", "subgraph", "op", "name", "placement", "partitions")
    assert [[node[key] for key in keys] for node in plan["nodes"]] == [
        [0, 0, "RELU", "relu", "device", [0]],
        [1, 0, "ADD", "sum", "device", [0]],
        [2, 0, "TANH", "file", "cpu", []],
    ]
    assert [len(node["reasons"]) for node in plan["nodes"]] == [0, 0, 1]
    assert plan["nodes"][2]["reasons"][0].keys() >= {"code", "message"}
    (partition,) = plan["partitions"]
    assert partition["nodes"] == [0, 1]
    assert [(o["op"], o["nodes"], o["inserted"]) for o in partition["operations"]] == [
        ("RELU", [0], None),
        ("ADD", [1], None),
    ]


def test_every_option_of_delegate_is_a_flag(cli, address, mocker):
    options = set(inspect.signature(Delegate).parameters) - {"token"}
    assert {f"--{o.replace('_', '-')}" for o in options} <= set(cli("run --help")[1].split())
    made = mocker.patch("delegate.cli.flags.Delegate", wraps=Delegate)
    given = {
        "device": address,
        "device_name": "reference",
        "max_partitions": 3,
        "min_partition_nodes": 2,
        "hybrid": "dequantize",
        "on_error": "raise",
        "prepare_timeout": 70.5,
        "execute_timeout": 80.5,
    }
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in given.items()]
    status, _, err = cli("run m.tflite --require-full --exclude 0,tanh --exclude 1", *flags)
    assert (status, 'node 0 "relu"' in err) == (1, True)
    given |= {"require_full": True, "exclude": [0, "tanh", 1]}
    assert {key: made.call_args.kwargs[key] for key in given} == given


def test_names_stay_text(cli, profile):
    name = "\x1b[2J[bold]\n\x9b\u202e"
    builder = ModelBuilder()
    y = builder.op("RELU", builder.input(name + "x", [2]), name=name)
    Path("odd.tflite").write_bytes(builder.build(y))
    Path("custom.tflite").write_bytes(
        builder.build(*builder.custom(name, [y], [builder.tensor([2])]))
    )
    path = profile(only=[])
    path.write_text(f"name = {json.dumps(name)}\ndescription = {json.dumps(name)}\nonly = []")
    with serve(SimulatedDevice(path)) as server:
        for line, wanted in [
            ("run odd.tflite --device", 0),
            ("run odd.tflite --require-full --device", 1),
            ("run odd.tflite --input a.npy --device", 2),
            ("run custom.tflite --device", 2),
            ("explain custom.tflite --device", 0),
            ("devices", 0),
        ]:
            status, out, err = cli(line, server.address)
            assert status == wanted, line
            assert r"\x1b[2J[bold]\n" in out + err, line
            assert (out + err).replace("\n", "").isprintable(), line
    nodes = json.loads(cli("explain custom.tflite --json --device cpu")[1])["nodes"]
    assert (nodes[0]["name"], nodes[1]["placement"]) == (name, "unsupported")


def test_devices(cli, profile):
    status, out, _ = cli("devices")
    assert status == 0
    assert {"reference", "litert", "tflite-micro"} <= {line.split()[0] for line in out.splitlines()}
    status, out, _ = cli("devices", profile(without=["SIN"], max_rank=4))
    assert status == 0
    assert {"small", "  ops: all but SIN", "  rank: at most 4"} <= set(out.splitlines())


def test_version_and_usage(cli):
    assert cli("--version") == (0, f"npu-delegate {__version__}\n", "")
    assert [cli(line)[0] for line in ("walk", "run", "run m.tflite --hybrid x")] == [2, 2, 2]


@pytest.mark.parametrize("line", ["run m.tflite --device", "explain m.tflite --device", "devices"])
def test_an_unreachable_server_is_status_3(cli, line):
    with socket.socket() as reserved:  # bound, so that it is nobody else's, but not listening
        reserved.bind(("127.0.0.1", 0))
        for address in (f"grpc://127.0.0.1:{reserved.getsockname()[1]}", "unix:gone"):
            status, out, err = cli(line, address)
            assert (status, out, err.count("\n")) == (3, "", 1)
            assert f"no accelerator server answers at {address}" in err


def process(line, stdout):
    command = [sys.executable, "-m", "delegate", *line.split()]
    env = {**os.environ, "PYTHONUNBUFFERED": ""}
    return subprocess.run(
        command, stdout=stdout, stderr=subprocess.PIPE, env=env, text=True, timeout=120
    )


def test_as_a_process_with_the_default_device_and_an_ascii_terminal():
    Path("odd.tflite").write_bytes(relu_file(name="né"))
    Path("accelerator_server.py").write_text("raise SystemExit('from the current folder')")
    command = [sys.executable, "-P", "-m", "delegate", "run", "odd.tflite", "--require-full"]
    env = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=120)
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, r"n\xe9: float32[4]")
    assert len(done.stderr.splitlines()) == 2  # the random input, and the plan's summary


def test_a_reader_that_has_left_is_no_error_to_report():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        assert process("explain m.tflite --device cpu", stdout=pipe).stderr == ""


def test_output_that_cannot_be_written():
    with Path("empty").open() as read_only:
        done = process("explain m.tflite --device cpu", stdout=read_only)
    assert (done.returncode, done.stderr) == (2, "error: [Errno 9] Bad file descriptor\n")


def test_estimate_prints_a_table_or_json_and_writes_a_trace(cli):
    Path("c.toml").write_text('extends = "reference"\n[cost]\nclock_hz = 1e6\nmacs_per_cycle = 1')
    status, out, _ = cli("estimate m.tflite --device c.toml --shape a=50x2 --json --trace t.json")
    assert (status, json.loads(out)["estimated_cycles"]) == (0, 2 + 100 + 100)
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert [event["dur"] for event in events if event.get("cat") == "node"] == [2, 100, 100]
    status, out, _ = cli("estimate m.tflite --device c.toml --exclude TANH")
    assert status == 0
    assert out.startswith("Estimate for c: over 4.00 us in all. The device's part is 4 cycles")
    assert "1 node on the CPU" in out
    status, _, err = cli("estimate m.tflite --device c.toml --trace missing/t.json")
    assert status == 2
    assert "missing/t.json: cannot write it" in err


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_device_without_figures_has_no_estimate(cli, device):
    status, out, err = cli("estimate m.tflite --trace t.json --device", device)
    assert status == 0
    assert out.startswith(f"{device} has no estimate")
    assert "No trace is written" in err
    assert not Path("t.json").exists()
    assert (
        json.loads(cli("estimate m.tflite --json --device", device)[1])["estimated_cycles"] is None
    )
    assert cli("estimate cut.tflite --device", device)[0] == 2
