"""The table of ONNX forms, by the name of our op."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from delegate.formats.onnx.writing.emitter import DraftTensor, Emitter, Source
from delegate.ops.base import Op

Form = Callable[..., DraftTensor | Sequence[DraftTensor]]
"""Takes an Emitter, the op and its inputs, and gives the outputs before any fused activation and
any rounding. It raises UnsupportedError for what it cannot write."""
_Form = TypeVar("_Form", bound=Form)

FORMS: dict[str, Form] = {}


def writes(*names: str) -> Callable[[_Form], _Form]:
    def register(form: _Form) -> _Form:
        FORMS.update(dict.fromkeys(names, form))
        return form

    return register


def writes_alike(**onnx_names: str) -> None:
    """Registers ops whose ONNX op takes the same inputs, and no attributes."""

    @writes(*onnx_names)
    def form(onnx: Emitter, op: Op, *inputs: Source) -> DraftTensor:
        gives = bool if onnx.out.dtype == bool else None
        return onnx(onnx_names[op.name], *inputs, gives=gives)
