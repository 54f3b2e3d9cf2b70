"""Builds a model of one ONNX node, and compares it with ONNX Runtime."""

import os
from dataclasses import dataclass, field

import numpy as np
from onnx import helper, numpy_helper

from delegate import Session
from delegate.formats import load_model
from delegate.graph.shape_inference import ShapeInference
from tests.support.onnx_models import runtime

SEEDS = range(int(os.environ.get("DELEGATE_SEEDS", "8")))


@dataclass
class Layer:
    """The inputs listed in `fed` arrive at run time, and the others are initializers."""

    op: str
    inputs: list
    attributes: dict = field(default_factory=dict)
    opset: int = 21
    outputs: int = 1
    fed: tuple = (0,)
    named: dict = field(default_factory=dict)
    """For an input's position, the names of its dynamic axes."""

    @property
    def feeds(self):
        return {f"in{i}": self.inputs[i] for i in self.fed if self.inputs[i] is not None}

    def model(self):
        names = ["" if x is None else f"in{i}" for i, x in enumerate(self.inputs)]
        results = [f"out{i}" for i in range(self.outputs)]
        declared, constants = [], []
        for i, (name, x) in enumerate(zip(names, self.inputs, strict=True)):
            if name in self.feeds:
                shape = [self.named.get(i, {}).get(axis, n) for axis, n in enumerate(x.shape)]
                code = helper.np_dtype_to_tensor_dtype(x.dtype)
                declared.append(helper.make_tensor_value_info(name, code, shape))
            elif name:
                constants.append(numpy_helper.from_array(x, name))
        graph = helper.make_graph(
            [helper.make_node(self.op, names, results, **self.attributes)],
            "layer",
            declared,
            [helper.make_empty_tensor_value_info(name) for name in results],
            constants,
        )
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()

    def emitted(self):
        """The vocabulary ops that the node expands to."""
        (fragment,) = ShapeInference.of(load_model(self.model()).graphs[0], {}).decomposed.values()
        return [step.definition for step in fragment.steps]

    def expected(self):
        return runtime(self.model()).run(None, self.feeds)

    def check(self, npu, expected=None, tolerance=1e-4):
        """Asserts placement and values, and gives the names of the ops that the device ran."""
        expected = self.expected() if expected is None else expected
        with Session(self.model(), npu) as session:
            assert [node.placement for node in session.plan.nodes] == ["device"]
            for got, wanted in zip(session.run(self.feeds).values(), expected, strict=True):
                np.testing.assert_allclose(
                    got, wanted, tolerance, tolerance, err_msg=str(self.attributes), strict=True
                )
            return {op.op for part in session.plan.partitions for op in part.operations}


def floats(rng, *shape):
    return np.asarray(rng.standard_normal(shape), np.float32)


def ints(rng, low, high, count):
    """Both ends are included."""
    return rng.integers(low, high + 1, count).tolist()


def pick(rng, *options):
    return options[rng.integers(len(options))]


def maybe_named(rng, rank):
    """For half of all draws, makes the batch and the spatial axes of input 0 dynamic."""
    return pick(rng, {}, {0: {axis: f"d{axis}" for axis in range(rank) if axis != 1}})
