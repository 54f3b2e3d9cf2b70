"""Turns a vector into an AcceleratorModel. It never reads an output's data."""

from dataclasses import dataclass

from delegate.ir.model import AcceleratorModel
from delegate.ir.tensors import Operand
from tests.conformance.emitter import Emitter
from tests.conformance.rules import RULES
from tests.conformance.vectors import CaseError, array_of, type_of


@dataclass(frozen=True)
class Translation:
    model: AcceleratorModel
    inputs: list
    """An array for each of the model's inputs."""
    outputs: list
    """For each of the model's outputs, its index among the vector's operands."""


def translate(case):
    operands, emit = case["operands"], Emitter()
    values = {
        index: _given(operand)
        for index, operand in enumerate(operands)
        if operand["role"] in ("input", "constant", "omitted")
    }
    for operation in case["operations"]:
        if (rule := RULES.get(operation["op"])) is None:
            raise CaseError(f"{operation['op']} has no mapping")
        emit.declared = [type_of(operands[index]) for index in operation["outputs"]]
        results = rule(emit, *(values[index] for index in operation["inputs"]))
        results = results if isinstance(results, list) else [results]
        for index, result in zip(operation["outputs"], results, strict=True):
            if result and result.rank == 0 and operands[index]["shape"]:
                result = emit("RESHAPE", result, [1])  # NNAPI's tensors have at least one axis
            values[index] = result

    inputs = [index for index in case["inputs"] if isinstance(values[index], Operand)]
    outputs = [index for index in case["outputs"] if values[index]]
    for position, index in enumerate(case["outputs"]):
        if index not in outputs and not operands[index].get("ignored"):
            raise CaseError(f"output {position} has no mapping")
    model = emit.model([values[i] for i in inputs], [values[i] for i in outputs])
    return Translation(model, [array_of(operands[index]) for index in inputs], outputs)


def _given(operand):
    """None if it is omitted, a Python value for a scalar parameter, and otherwise an Operand."""
    if not operand.get("data"):
        return None
    if not operand["type"].startswith("TENSOR_"):
        return array_of(operand).item()
    return Operand(type_of(operand), array_of(operand) if operand["role"] == "constant" else None)
