"""The demo and the wheel."""

import re
import runpy
import zipfile
from collections import Counter
from pathlib import Path

from hatchling.build import build_wheel

from delegate import Session
from delegate.session.delegate import Delegate

ROOT = Path(__file__).parents[2]


def test_the_demo_fits_a_float_classifier_whole(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.argv", ["demo", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples" / "classify_shapes.py"), run_name="__main__")
    assert float(re.search(r"Top-1 +\S+ +([\d.]+)%", capsys.readouterr().out)[1]) > 95
    with Delegate("ethos-u55") as npu:
        plan = Session(tmp_path / "shapes_int8.tflite", npu).plan
    assert {node.placement for node in plan.nodes} == {"device"}


def test_the_wheel_holds_the_source_and_its_data(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    with zipfile.ZipFile(tmp_path / build_wheel(str(tmp_path))) as wheel:
        names = set(wheel.namelist())
        (scripts,) = (wheel.read(n).decode() for n in names if n.endswith("entry_points.txt"))
    assert names >= {
        "delegate/protos/accelerator.proto",
        "delegate/device/wire/generated/accelerator_pb2.py",
        "delegate/py.typed",
        "accelerator_server/py.typed",
        "accelerator_server/profiles/reference.toml",
    }
    tops = {name.split("/")[0] for name in names if ".dist-info/" not in name}
    assert tops == {"delegate", "accelerator_server"}
    assert set(re.findall(r"(\S+) =", scripts)) == {"delegate", "accelerator-server", "accelerator"}
    assert "[pytest11]\naccelerator = accelerator_server.testing.pytest_plugin" in scripts


def test_no_two_classes_share_a_name():
    sources = [
        p for name in ("delegate", "accelerator_server") for p in (ROOT / name).rglob("*.py")
    ]
    texts = (path.read_text() for path in sources if "generated" not in path.parts)
    names = Counter(name for text in texts for name in re.findall(r"(?m)^class _?(\w+)", text))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_tests_use_no_benchmark():
    """Benchmarks build on the tests' models and oracles, so what both need is in tests/support."""
    importers = [
        str(path.relative_to(ROOT))
        for path in (ROOT / "tests").rglob("*.py")
        if re.search(r'(?m)(^\s*(from|import) |"-m", ")benchmarks\b', path.read_text())
    ]
    assert importers == []
