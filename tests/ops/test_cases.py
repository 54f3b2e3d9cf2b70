"""Runs every case beside LiteRT: on the CPU path, through gRPC, and with less known in advance.

DELEGATE_SEEDS sets how many random models each case draws.
"""

import os
import zlib

import numpy as np
import pytest

import tests.ops.cases  # noqa: F401 (fills CASES)
from accelerator_server import SimulatedDevice, serve
from delegate import Delegate, Session
from delegate.formats.tflite.operators import CONVERTERS
from tests.ops.draw import CASES, Draw
from tests.support.litert import XNNPACK, LiteRt, assert_all_close
from tests.support.rewrites import (
    with_constants_as_inputs,
    with_float_weights,
    with_unknown_dims,
)

SEEDS = int(os.environ.get("DELEGATE_SEEDS", "2"))


@pytest.fixture(scope="module")
def delegates(address):
    opened = {
        hybrid: Delegate(address, require_full=True, hybrid=hybrid)
        for hybrid in ("auto", "dequantize", "qd8")
    }
    yield opened
    for delegate in opened.values():
        delegate.close()


@pytest.fixture
def device(case, delegates, profile):
    if not case.lowered:
        yield delegates[case.hybrid]
        return
    with (
        serve(SimulatedDevice(profile(without=[case.op]))) as server,
        Delegate(server.address, require_full=True) as delegate,
    ):
        yield delegate


@pytest.mark.parametrize("case", CASES, ids=str)
def test_case(case, device):
    for seed in range(SEEDS):
        draw = Draw(case.op, case.kind, np.random.default_rng([seed, zlib.crc32(case.op.encode())]))
        try:
            check(case, draw, device, seed)
        except Exception as error:
            error.add_note(f"seed {seed}, inputs {[x.shape for x in draw.inputs.values()]}")
            raise


def check(case, draw, npu, seed):
    outputs = case.build(draw)
    model = draw.builder.build(*(outputs if isinstance(outputs, list) else [outputs]))
    inputs = draw.inputs
    on_cpu = on_device = expected(case, LiteRt(model, case.resolver), inputs)
    if case.hybrid == "dequantize":
        on_device = expected(case, LiteRt(with_float_weights(model)), inputs)
    elif case.hybrid == "qd8":
        xnnpack = LiteRt(model, XNNPACK)
        on_device = expected(case, xnnpack, inputs)
        assert xnnpack.is_delegated()

    compare(case, Session(model), inputs, on_cpu)
    with Session(model, npu) as session:
        assert [info.shape for info in session.outputs] == [
            tuple(d if isinstance(d, str) else e for d, e in zip(info.shape, x.shape, strict=True))
            for info, x in zip(session.outputs, on_device[0], strict=True)
        ]
        emitted = [op for partition in session.plan.partitions for op in partition.operations]
        assert set((case.emits or case.op).split()) <= {operation.op for operation in emitted}
        assert all(operation.nodes for operation in emitted)
        compare(case, session, inputs, on_device)

    if seed % 2:
        model = with_unknown_dims(model, draw.rng)
    else:
        model, constants = with_constants_as_inputs(model)
        inputs = inputs | constants
    with Session(model, npu) as session:
        results = compare(case, session, inputs, on_device)
        assert_claims_hold([*session.inputs, *session.outputs], inputs | results)


def expected(case, litert, inputs):
    return [litert.run(inputs) for _ in range(case.runs)]


def compare(case, session, inputs, runs):
    for wanted in runs:
        results = session.run(inputs)
        assert_all_close(results, wanted, case.tolerance)
    return results


def assert_claims_hold(infos, arrays):
    sizes = {}
    for info in infos:
        for claimed, dim in zip(info.shape, arrays[info.name].shape, strict=True):
            wanted = sizes.setdefault(claimed, dim) if isinstance(claimed, str) else claimed
            assert dim == wanted, (info, arrays[info.name].shape)


def test_every_importer_row_has_a_case():
    assert CONVERTERS.keys() - {case.op for case in CASES} == set()
