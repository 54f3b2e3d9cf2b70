"""`run`: one run of a model, with its outputs and its plan."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from delegate.data.arrays import write_outputs
from delegate.data.dataset import Scaling, image_reader
from delegate.data.labels import Labels, TopClass, top_classes, top_classes_table
from delegate.data.run_inputs import input_paths, inputs_for_run
from delegate.files import ARRAYS, PathName
from delegate.ir.tensors import Array, format_shape
from delegate.planner.plan import Plan
from delegate.session.delegate import Delegate
from delegate.session.fallbacks import Fallback
from delegate.session.loading import ModelLike, parse
from delegate.session.session import Session, engine_of
from delegate.text import printable

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True, eq=False)
class RunResult:
    """`str()` of it shows the outputs, and `to_dict()` is what `--json` prints."""

    outputs: Mapping[str, Array]
    top_classes: Mapping[str, tuple[TopClass, ...]]
    """For each output that the labels fit, the best classes of each example."""
    fallbacks: tuple[Fallback, ...]
    plan: Plan = field(repr=False)
    _sources: tuple[object, ...] = field(repr=False)

    def save(self, path: PathName) -> None:
        """Writes the outputs as an .npz file, and never over an input."""
        ARRAYS.check(path, self._sources)
        write_outputs(Path(path), self.outputs)

    def to_dict(self) -> dict[str, Any]:
        """A complex value is a pair. One that is not finite is "nan", "inf" or "-inf"."""
        outputs = [
            {
                "name": name,
                "dtype": array.dtype.name,
                "shape": list(array.shape),
                "values": _json_values(array),
                "top_classes": self.top_classes.get(name),
            }
            for name, array in self.outputs.items()
        ]
        report = {
            "format_version": FORMAT_VERSION,
            "device": self.plan.device,
            "summary": self.plan.summary(),
            "outputs": outputs,
            "fallbacks": self.fallbacks,
        }
        return msgspec.json.decode(msgspec.json.encode(report), type=dict[str, Any])

    def __str__(self) -> str:
        lines = []
        for name, array in self.outputs.items():
            lines.append(f"{printable(name)}: {array.dtype}{format_shape(array.shape)}")
            if name in self.top_classes:
                lines += top_classes_table(self.top_classes[name])
            else:
                lines.append(np.array2string(array, max_line_width=100, threshold=64))
        return "\n".join(lines)


def run(
    model: ModelLike,
    device: Delegate | None = None,
    inputs: Any = None,
    *,
    mean: Scaling = None,
    std: Scaling = None,
    seed: int = 0,
    labels: PathName | None = None,
) -> RunResult:
    """Prepares a model, runs it once and frees it. For more runs than one, use a `Session`.

    Args:
        model: What `load` takes or returns.
        device: Where to run what it can. Without one, everything runs on the CPU.
        inputs: What `Session.run` takes, or .npy, .npz or image files, each as `[NAME=]PATH`.
            By default, a random input.
        mean: With `std`, an image's pixels become (pixel - mean) / std.
        std: One value, or one for each channel.
        seed: For the random input.
        labels: A file with the name of each class.
    """
    images = image_reader(mean, std)
    known_labels = None if labels is None else Labels.read(Path(labels))
    parsed = parse(model)
    with Session(parsed, device) as session:
        outputs = session.run(inputs_for_run(engine_of(session).planning, inputs, images, seed))
    class_names = known_labels.for_outputs(outputs) if known_labels else {}
    best = {
        info.name: top_classes(outputs[info.name], info.quantization, class_names[info.name])
        for info in session.outputs
        if info.name in class_names
    }
    return RunResult(
        outputs=outputs,
        top_classes=best,
        fallbacks=tuple(session.fallbacks),
        plan=session.plan,
        _sources=(parsed.path, labels, *input_paths(inputs)),
    )


def _json_values(array: Array) -> Any:
    """As nested lists. JSON has neither complex numbers nor ones that are not finite."""
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    if array.dtype.kind in "biuOSU":
        return array.tolist()
    floats = array.astype(np.float64)
    values = floats.astype(object)
    is_special = ~np.isfinite(floats)
    values[is_special] = floats[is_special].astype(str)
    return values.tolist()
