"""What `shrink` ends with, and the folder that it is saved as."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from delegate.data.arrays import write_outputs
from delegate.errors import ConfigError
from delegate.files import ARRAYS, TEST, TFLITE, PathName
from delegate.ir.tensors import Array
from delegate.text import counted, printable

_TEST = '''\
"""Written by `delegate shrink`. It fails for as long as the device gives {failure}.

Run it with `pytest`, after `pip install npu-delegate pytest`. DELEGATE_DEVICE chooses the
device, by its address, name or profile.
"""

import os
from pathlib import Path

import numpy as np

from delegate import Delegate, Session
from delegate.reports import compare

HERE = Path(__file__).parent
DEVICE = os.environ.get("DELEGATE_DEVICE", {device!r})
OPTIONS = {options!r}
MARGINS = {margins!r}


def test_the_device_computes_what_the_cpu_does():
    assert DEVICE, "set DELEGATE_DEVICE to the device's address, name or profile"
    model, inputs = HERE / "model.tflite", dict(np.load(HERE / "inputs.npz"))
    with Delegate(DEVICE, on_error="raise", **OPTIONS) as npu, Session(model, npu) as session:
        assert session.plan.partitions, "the device takes none of the model"
        outputs = session.run(inputs)
        comparison = compare(model, npu, inputs)
    assert comparison.first_divergence is None, comparison.summary()
    for name, expected in np.load(HERE / "expected.npz").items():
        assert outputs[name].shape == expected.shape
        assert np.allclose(outputs[name], expected, 0, MARGINS[name], equal_nan=True), name
'''
_FILES = {"model.tflite": TFLITE, "test_reproducer.py": TEST}
_FILES |= dict.fromkeys(("inputs.npz", "expected.npz", "actual.npz"), ARRAYS)


@dataclass(frozen=True, kw_only=True)
class Reproducer:
    """`str(reproducer)` sums it up, and `to_dict()` is what `--json` prints."""

    device: str
    """Its name. Its address or path is in no file."""
    failure: str
    ops: tuple[str, ...]
    original_nodes: tuple[int, ...]
    """Where it came from. That is in no file."""
    keeps_values: bool
    trials: int
    content: bytes = field(repr=False)
    inputs: Mapping[str, Array] = field(repr=False)
    expected: Mapping[str, Array] = field(repr=False)
    actual: Mapping[str, Array] | None = field(repr=False)
    """None if the device gives nothing."""
    _margins: Mapping[str, float] = field(repr=False)
    _built_in: str | None = field(repr=False)
    _options: Mapping[str, Any] = field(repr=False)
    _source: object = field(repr=False)

    def save(self, folder: PathName) -> None:
        """Writes model.tflite, inputs.npz, expected.npz, actual.npz and test_reproducer.py."""
        check_folder(folder := Path(folder), [self._source])
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(
                f"{printable(str(folder))}: cannot make it: {error.strerror}"
            ) from None
        with TFLITE.replacing(folder / "model.tflite") as draft:
            draft.write_bytes(self.content)
        write_outputs(folder / "inputs.npz", self.inputs)
        write_outputs(folder / "expected.npz", self.expected)
        if self.actual is None:
            (folder / "actual.npz").unlink(missing_ok=True)
        else:
            write_outputs(folder / "actual.npz", self.actual)
        text = _TEST.format(
            failure=self.failure,
            device=self._built_in,
            options=self._options,
            margins=self._margins,
        )
        with TEST.replacing(folder / "test_reproducer.py") as draft:
            draft.write_text(text, "utf-8")

    def to_dict(self) -> dict[str, Any]:
        keys = ("device", "failure", "ops", "original_nodes", "keeps_values", "trials")
        return {"format_version": 1, **{key: getattr(self, key) for key in keys}}

    def __str__(self) -> str:
        shapes = ", ".join(f"{x.dtype}{list(x.shape)}" for x in self.inputs.values())
        values = (
            "the original's weights and inputs"
            if self.keeps_values
            else "nothing of the original but these ops"
        )
        nodes = ", ".join(map(str, self.original_nodes[:8]))
        return (
            f"{printable(self.device)} gives {self.failure} with {counted(len(self.ops), 'node')}:"
            f" {', '.join(self.ops[:8])}, on {shapes or 'no input'}.\n"
            f"Their ids in the original: {nodes}. The reproducer holds {values}."
        )


def check_folder(folder: Path, inputs: Iterable[object]) -> None:
    """Raises ConfigError if saving there would replace anything but an earlier reproducer."""
    others = list(inputs)
    if os.path.lexists(folder) and not folder.is_dir():
        raise ConfigError(f"{printable(str(folder))}: it is not a folder")
    if not folder.exists():
        return
    is_earlier = (folder / "test_reproducer.py").is_file()
    for name, kind in _FILES.items():
        kind.check(folder / name, others)
        if (folder / name).exists() and not is_earlier:
            raise ConfigError(f"{printable(str(folder / name))}: it exists; name another folder")
