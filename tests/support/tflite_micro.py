"""Holds the profile of TFLite Micro against the real runtime, on files as we write them."""

import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tests.ops.cases  # noqa: F401 (fills CASES)
from accelerator_server import profiles
from accelerator_server.backends.tflite_micro.worker import open_runtime
from accelerator_server.backends.worker_process import WorkerProcess
from accelerator_server.profiles.profile import load_profile
from accelerator_server.simulator.constraints import verdict_on
from delegate import DelegateError, DeviceError, Session
from delegate.formats.tflite.flatbuffer import unpack
from delegate.formats.tflite.model import import_tflite
from delegate.graph.host.base import HostOp
from delegate.ir.model import AcceleratorModel
from tests.ops.draw import CASES, Draw
from tests.support.data import manifest, random_array, tflite_path
from tests.support.exported import exported
from tests.support.rewrites import with_constants_as_inputs

_HOSTS = Path(profiles.__file__).with_name("hosts")
PROFILE = load_profile(_HOSTS / "tflite-micro.toml")
_UNCHECKED = load_profile(_HOSTS / "tflite-micro-unchecked.toml")
VARIATIONS = ("as tested", "more axes", "no constants", "other types", "other scales")
_KINDS = ("float32", "qint8", "qint16", "quint8", "int8", "int16", "int32", "int64", "bool")
_MOST_STEPS = {1: 2, 2: 32}
"""By an integer's size. The runtime rounds in its own way, and has its own tanh and logistic."""


@dataclass(frozen=True)
class Sample:
    label: str
    content: bytes
    inputs: list
    wanted: list


@dataclass(frozen=True)
class Outcome:
    label: str
    reason: str | None
    """Why the profile refuses the model."""
    failure: str | None
    """What went wrong in the runtime."""

    @property
    def kind(self):
        if self.failure:
            return "both refuse" if self.reason else "false yes"
        return "false no" if self.reason else "both accept"

    def __str__(self):
        return f"{self.kind}: {self.label}: {self.failure or self.reason}"


class Judge:
    def __enter__(self):
        self._worker = WorkerProcess("TFLite Micro", open_runtime)
        return self

    def __exit__(self, *error):
        self._worker.close()

    def outcome(self, sample):
        """A wrong result that the runtime does not report must break one of the unchecked limits,
        since those are all that the `tflite-micro` device applies."""
        try:
            self._worker.call("load", "model", sample.content)
            got = self._worker.call("run", "model", sample.inputs)
        except DeviceError as error:
            return Outcome(sample.label, refusal(sample.content), error.message)
        failure = next(filter(None, map(difference, got, sample.wanted)), None)
        reason = refusal(sample.content, _UNCHECKED if failure else PROFILE)
        return Outcome(sample.label, reason, failure)


def whole_model(graph):
    operations = tuple(node.operation for node in graph.nodes)
    return AcceleratorModel(graph.tensors, operations, graph.inputs, graph.outputs)


def refusal(content, profile=PROFILE):
    """The profile's first reason against any of a file's operations but control flow."""
    for graph in import_tflite(content, "model", {}).graphs:
        model = whole_model(graph)
        for operation in model.operations:
            if isinstance(operation.definition, HostOp):
                continue
            for reason in verdict_on(profile, model, operation).reasons:
                return f"{operation.op}: {reason.message}"
    return None


def difference(got, wanted):
    if got.shape != wanted.shape:
        return f"a result of shape {got.shape}, not {wanted.shape}"
    if wanted.dtype.kind in "fc":
        peak = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        is_close = np.allclose(got, wanted, rtol=0, atol=1e-3 * peak + 1e-6, equal_nan=True)
        return None if is_close else "other floats"
    steps = np.abs(got.astype(float) - wanted).max(initial=0)
    most = 0 if wanted.dtype == bool else _MOST_STEPS.get(wanted.itemsize, 0)
    return f"a result {steps:.0f} steps off" if steps > most else None


class _DeepDraw(Draw):
    """Gives an op that takes any rank five or six axes."""

    def shape(self, ranks=(1, 4), sizes=(1, 6)):
        if ranks[1] < 4 or ranks[0] == ranks[1]:
            return super().shape(ranks, sizes)
        return super().shape((5, 6), (sizes[0], max(sizes[0], 3)))


class _ScaledDraw(Draw):
    """Makes each scale up to 256 times larger or smaller."""

    def type(self, kind=None, reach=None):
        drawn = super().type(kind, reach)
        if "scale" in drawn:
            drawn["scale"] *= 2.0 ** self.int(-8, 8)
        return drawn


_DRAWS = {"more axes": _DeepDraw, "other scales": _ScaledDraw}


def _cases_and_kinds(variation, ops):
    cases = [case for case in CASES if ops is None or case.op in ops]
    cases = [case for case in cases if case.op not in ("IF", "WHILE")]  # no profile has a say
    if variation != "as tested":  # an op that is absent stays so
        cases = [case for case in cases if PROFILE.only.intersection([case.op, case.emits])]
    if variation == "other scales":
        return [(case, case.kind) for case in cases if case.kind in ("qint8", "qint16")]
    if variation != "other types":
        return [(case, case.kind) for case in cases]
    tested = {(case.op, case.build, case.kind) for case in cases}
    builds = {(case.op, case.build): case for case in cases}
    return [
        (case, kind)
        for case in builds.values()
        for kind in _KINDS
        if "complex" not in case.kind and (case.op, case.build, kind) not in tested
    ]


def single_op_models(variation, seeds, ops=None):
    """A sample for each seed of each of the op tests' cases that we can run and write."""
    for case, kind in _cases_and_kinds(variation, ops):
        for seed in seeds:
            rng = np.random.default_rng([seed, zlib.crc32(case.op.encode())])
            draw = _DRAWS.get(variation, Draw)(case.op, kind, rng)
            try:
                outputs = case.build(draw)
                model = draw.builder.build(*(outputs if isinstance(outputs, list) else [outputs]))
            except Exception:
                if variation == "as tested":
                    raise
                continue  # the case was not written for this
            inputs = draw.inputs
            if variation == "no constants":
                model, constants = with_constants_as_inputs(model)
                inputs = inputs | constants
            is_unchanged = {
                "more axes": all(x.ndim < 5 for x in inputs.values()),
                "no constants": len(inputs) == len(draw.inputs),
            }
            if is_unchanged.get(variation):
                continue
            shapes = [x.shape for x in inputs.values()]
            label = f"{case.op} {kind} {case.build.__name__} seed {seed} {shapes}"
            with suppress(DelegateError):
                yield _sample(label, model, inputs)


def public_models():
    for name in manifest():
        path, rng = tflite_path(name), np.random.default_rng(0)
        graph = unpack(path.read_bytes()).subgraphs[0]
        with suppress(DelegateError), Session(path) as session:
            inputs = {
                info.name: random_array(rng, tuple(graph.tensors[index].shape), info.dtype)
                for info, index in zip(session.inputs, graph.inputs, strict=False)
            }
            yield _sample(name, path, inputs)


def _sample(label, model, inputs):
    content = exported(model, input_shapes={name: x.shape for name, x in inputs.items()})
    with Session(content) as session:
        results = session.run(inputs)
    return Sample(label, content, [inputs[i.name] for i in session.inputs], list(results.values()))
