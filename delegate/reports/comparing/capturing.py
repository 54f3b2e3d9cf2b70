"""Gets a model's inner tensors from a device, by `capture` if it can and otherwise as outputs.

A whole-graph compiler often has no way to show a tensor that is not an output. Such a device is
given the model with those tensors as further outputs, which takes one more compile. If it will not
take that either, it runs growing prefixes: for each tensor, the operations that lead to it.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from delegate.device.client.checked import Prepared
from delegate.device.client.failures import LOST, TRANSIENT
from delegate.device.protocol import Execution
from delegate.errors import DeviceError
from delegate.ir.model import AcceleratorModel, part_of
from delegate.ir.tensors import Array
from delegate.reports.comparing.tracing import Execute, Launch
from delegate.session.link import Link


class CapturingDevice:
    """Nothing falls back. It learns from the first calls what the device can do."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.can_capture: bool | None = None
        self.has_run_prefixes = False

    def launcher(self, stack: ExitStack) -> Launch:
        """`stack` frees the models."""
        return partial(self._launch, stack)

    @property
    def note(self) -> str | None:
        if self.can_capture is not False:
            return None
        way = "ran growing prefixes" if self.has_run_prefixes else "gave them as further outputs"
        return f"the device cannot capture inner tensors, so it {way}"

    def _launch(self, stack: ExitStack, model: AcceleratorModel) -> Execute:
        tapped = _TappedModel(self, model)
        stack.callback(tapped.release)
        return tapped.execute


class _TappedModel:
    def __init__(self, device: CapturingDevice, model: AcceleratorModel) -> None:
        self._device = device
        self._link = device.link
        self._model = model
        self._variants: dict[tuple[int, ...], Prepared] = {}
        """The prepared models, by the outputs that each has beyond the model's own."""
        self._takes_more_outputs = True

    def execute(self, inputs: Sequence[Array], capture: Sequence[int]) -> Execution:
        if not capture or self._device.can_capture:
            return self._link.execute(self._variant(), inputs, capture)
        if self._device.can_capture is None:
            execution = self._try_capturing(inputs, capture)
            self._device.can_capture = execution is not None
            if execution:
                return execution
            self.release()
        if self._takes_more_outputs:
            try:
                return self._with_more_outputs(inputs, capture)
            except DeviceError as error:
                if _may_pass(error):
                    raise
            self._takes_more_outputs = False
            self.release()
        return self._by_prefixes(inputs, capture)

    def release(self) -> None:
        self._link.release(self._variants.values())
        self._variants.clear()

    def _variant(self, more_outputs: Sequence[int] = ()) -> Prepared:
        key = tuple(more_outputs)
        if key not in self._variants:
            model = replace(self._model, outputs=(*self._model.outputs, *key))
            self._variants[key] = self._link.prepare(model if key else self._model)
        return self._variants[key]

    def _try_capturing(self, inputs: Sequence[Array], capture: Sequence[int]) -> Execution | None:
        """None if runs fail just when they capture. Any other failure is raised."""
        prepared = self._variant()
        try:
            return self._link.execute(prepared, inputs, capture)
        except Exception as error:  # a driver in this process may refuse with any exception
            if _may_pass(error):
                raise
            failure = error
        self._link.execute(prepared, inputs)
        try:
            self._link.execute(prepared, inputs, capture)
        except Exception as error:
            if _may_pass(error):
                raise
            return None
        raise failure

    def _with_more_outputs(self, inputs: Sequence[Array], capture: Sequence[int]) -> Execution:
        results = self._link.execute(self._variant(capture), inputs).outputs
        count = len(self._model.outputs)
        return Execution(results[:count], captured=dict(zip(capture, results[count:], strict=True)))

    def _by_prefixes(self, inputs: Sequence[Array], capture: Sequence[int]) -> Execution:
        """The device holds one model at a time, since it may have room for no more."""
        outputs = self._link.execute(self._variant(), inputs).outputs
        self.release()
        self._device.has_run_prefixes = True
        given = dict(zip(self._model.inputs, inputs, strict=True))
        captured = {index: self._run_prefix(index, given) for index in capture}
        return Execution(outputs, captured=captured)

    def _run_prefix(self, operand: int, given: dict[int, Array]) -> Array:
        positions = _leading_to(self._model, operand)
        prefix = replace(part_of(self._model, positions), outputs=(operand,))
        try:
            prepared = self._link.prepare(prefix)
            try:
                inputs = [given[index] for index in prefix.inputs]
                return self._link.execute(prepared, inputs).outputs[0]
            finally:
                self._link.release([prepared])
        except DeviceError as error:
            blamed = [positions[i] for i in error.operations if 0 <= i < len(positions)]
            error.operations = tuple(blamed or positions[-1:])
            raise


def _leading_to(model: AcceleratorModel, operand: int) -> list[int]:
    """The positions of the operations that the operand depends on, in order."""
    needed = {operand}
    positions = []
    for position, operation in reversed(list(enumerate(model.operations))):
        if not needed.isdisjoint(operation.outputs):
            needed.update(operation.reads)
            positions.append(position)
    return positions[::-1]


def _may_pass(error: Exception) -> bool:
    return isinstance(error, DeviceError) and error.code in (*LOST, *TRANSIENT)
