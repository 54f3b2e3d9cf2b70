"""Seeded random graphs, cut at random and resized for each run, give NumPy's results."""

import os
import random

import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, Device
from delegate.litert import LiteRtDelegate
from tests.litert.interpreters import Plugged
from tests.rules.random_graphs import RUNS, RandomGraph
from tests.support.litert import REFERENCE, XNNPACK, assert_close


@pytest.mark.parametrize("seed", range(4 * int(os.environ.get("DELEGATE_SEEDS", "6"))))
def test_the_plan_is_what_runs(seed, profile, mocker):
    graph, rng = RandomGraph(seed), random.Random(seed)
    simulated = SimulatedDevice(profile(dynamic_shapes=bool(seed % 2)))
    device = mocker.Mock(spec=Device, wraps=simulated)
    options = {
        "exclude": rng.sample(range(12), rng.randint(0, 6)),
        "max_partitions": rng.choice([None, None, 1, 2]),
        "min_partition_nodes": rng.choice([1, 1, 2]),
    }
    with Delegate(device, on_error="raise", **options) as npu:
        plug_in = LiteRtDelegate(graph.model, npu)
        plugged = Plugged(graph.model, plug_in, resolver=rng.choice([REFERENCE, XNNPACK]))
        for run in range(RUNS):
            if not all(arrays[run].size for arrays in graph.values.values()):
                continue  # LiteRT's own kernels do not all take empty tensors
            device.execute.reset_mock()
            got = plugged.run(graph.arrays(graph.inputs, run))
            for array, wanted in zip(got, graph.arrays(graph.outputs, run), strict=True):
                assert_close(array, wanted)
            plan = plug_in.plan
            assert device.execute.call_count == len(plan.partitions)
            assert len(plan.partitions) <= (options["max_partitions"] or len(plan.nodes))
            assert all(len(p.nodes) >= options["min_partition_nodes"] for p in plan.partitions)
            assert all(plan.nodes[i].placement != "device" for i in options["exclude"])
