"""The search for precision, the options that steer it, and what the report says of it."""

import itertools
import json
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from delegate import ConfigError, Session, fit
from delegate.fitting import rerunning
from delegate.fitting.frontier import Choices, TensorConversion, _best_at
from tests.fitting import networks
from tests.fitting.networks import Network, chain, normal, pictures
from tests.support.fitting import Scores
from tests.toolchain.samples import on

MAPS = normal(1, 20, 1, 16, 8, 8)
FRAGILE = chain(8, fragile=4)


def raised(fitted):
    return {node.id for note in fitted.changes if "int16" in note.text for node in note.nodes}


def test_it_stays_in_int8_where_that_serves():
    fitted = fit(chain(4), on("ethos-u55"), MAPS)
    assert (list(fitted.precisions), fitted.narrow_cycles) == (["int8"], None)


def test_it_raises_what_needs_it_and_says_what_that_cost():
    model = chain(8, fragile=4, side=12, size=3)
    maps, fresh = normal(1, 2, 20, 1, 16, 12, 12)
    narrow, fitted, wide = (
        fit(model, on("ethos-u55"), maps, precision=each, channels_last=True)
        for each in ("int8", "auto", "int16")
    )
    assert narrow.sqnr < 10
    assert (list(narrow.precisions), list(wide.precisions)) == (["int8"], ["int16"])
    assert {4, 5} <= raised(fitted) < set(range(8))
    assert Scores(model, fitted.content, {"x": fresh}).sqnr() > 27
    assert narrow.after.total_cycles < fitted.after.total_cycles < wide.after.total_cycles
    assert fitted.narrow_cycles == pytest.approx(narrow.after.total_cycles, rel=0.02)
    assert "Raising nodes for accuracy costs" in str(fitted)
    first = narrow.error_sources[0]
    assert ([node.id for node in first.nodes], first.kind) == ([4], "activations")
    assert first.share > 0.9
    assert f"the activations of {first.nodes[0]}" in str(narrow)


def test_it_never_leaves_the_device_for_accuracy():
    fitted = fit(FRAGILE, on("edgetpu"), MAPS, channels_last=True)
    assert (fitted.passed, fitted.on_cpu, list(fitted.precisions)) == (False, (), ["int8"])


def test_a_device_that_takes_floats_gets_them_where_it_has_no_16_bits():
    fitted = fit(FRAGILE, on("xnnpack"), MAPS, channels_last=True)
    assert (fitted.passed, fitted.on_cpu) == (True, ())
    assert set(fitted.precisions) == {"int8", "float32"}


def test_a_classifier_is_raised_until_it_keeps_its_answers():
    g = Network()
    offset = np.full(10, 40, "f")  # it has 40 dB, and hides which score is highest
    model = g.build(g.op("Add", g.dense(g.input("x", [1, 32]), 32, 10), offset))
    samples, fresh = normal(1, 100, 1, 32), {"x": normal(2, 400, 1, 32)}
    narrow, fitted = (fit(model, on("ethos-u55"), samples, precision=p) for p in ("int8", "auto"))
    assert narrow.sqnr > 40
    assert Scores(model, narrow.content, fresh).agreement() < 0.95
    assert Scores(model, fitted.content, fresh).agreement() > 0.97


def test_workers_give_the_same_file():
    with ThreadPoolExecutor(2) as executor:
        shared = fit(FRAGILE, on("ethos-u55"), MAPS, executor=executor)
    assert shared.content == fit(FRAGILE, on("ethos-u55"), MAPS).content


@pytest.mark.slow
def test_ten_times_the_nodes_take_at_most_fifteen_times_the_steps(mocker):
    runs = mocker.spy(rerunning.Program, "run")
    counts = []
    for depth in (30, 300):
        runs.reset_mock()
        fit(chain(depth, fragile=depth // 2), on("ethos-u55"), MAPS[:10], min_sqnr=12)
        counts.append(runs.call_count)
    assert counts[1] <= 15 * counts[0]


@pytest.mark.parametrize(
    ("settings", "wide"),
    [({4: "int16", "t5_0": "INT16"}, {4, 5}), (["t[67]_*=int16"], {6, 7}), ("Conv=int16", None)],
)
def test_set_fixes_the_precision_of_nodes(settings, wide):
    fitted = fit(FRAGILE, on("ethos-u55"), MAPS[:8], precision="int8", set=settings)
    assert raised(fitted) == (wide or set(range(8)))


def test_the_search_leaves_a_set_node_alone(cli, tmp_path):
    (tmp_path / "m.onnx").write_bytes(FRAGILE)
    np.save(tmp_path / "x.npy", MAPS[:8])
    files = tmp_path / "m.onnx", "--calibration", tmp_path / "x.npy", "-o", tmp_path / "m.tflite"
    status, out, _ = cli("fit --device ethos-u55 --json --set 4=int8", *files)
    assert status == 1
    assert json.loads(out)["error_sources"][0]["nodes"][0]["id"] == 4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "int4"}, 'precision: "int4" is not auto, int8'),
        ({"set": ["Conv"]}, "expected PATTERN=PRECISION"),
        ({"set": ["Cnov=int16"]}, 'matches no node.*did you mean "Conv"'),
        ({"set": {"Conv": "float16"}}, "is not int8, uint8, int16, uint16 or float32"),
        ({"outputs": ["t3_1"]}, 'computes no tensor "t3_1"; did you mean'),
        ({"split_outputs": True}, "no output of .* is a concatenation"),
    ],
)
def test_a_bad_option_is_named(options, words):
    with pytest.raises(ConfigError, match=words):
        fit(FRAGILE, on("ethos-u55"), MAPS[:4], **options)


def test_outputs_can_be_split_or_cut():
    samples = pictures(1)["x"]
    split = fit(networks.detector(), on("ethos-u55"), samples, split_outputs=True)
    assert (split.passed, split.on_cpu) == (True, ())
    outputs = Session(split).outputs
    assert [(info.dtype.kind, info.shape) for info in outputs] == [
        ("i", (1, 4, 64)),
        ("i", (1, 3, 64)),
    ]
    cut = fit(networks.detector(), on("ethos-u55"), samples, outputs=["t3_0", "t2_0"])
    assert (cut.passed, cut.on_cpu) == (True, ())
    assert [(info.name, info.shape) for info in Session(cut).outputs] == [
        ("t3_0", (1, 32, 8, 8)),
        ("t2_0", (1, 16, 8, 8)),
    ]
    assert "SOFTMAX" not in {node.op for node in cut.plan.nodes}


@pytest.mark.parametrize("seed", range(20))
def test_the_cut_is_the_cheapest_of_all_choices(seed):
    rng = np.random.default_rng(seed)
    units = range(7)
    costs = dict(enumerate(rng.integers(1, 30, 6).tolist()))  # the last cannot be widened
    conversions = [
        TensorConversion(unit, set(rng.integers(7, size=2).tolist()), int(rng.integers(20)))
        for unit in units
    ]
    noises = [(frozenset(rng.integers(7, size=2).tolist()), int(rng.integers(60))) for _ in units]
    choices = Choices(costs, (), conversions, noises)

    def total(wide):
        differing = (
            c for c in conversions if any((r in wide) != (c.writer in wide) for r in c.readers)
        )
        left = (noise for own, noise in noises if not own <= wide)
        return sum(costs[u] for u in wide) + sum(c.cycles for c in differing) + sum(left)

    every = (set(each) for n in range(7) for each in itertools.combinations(costs, n))
    assert math.isclose(total(_best_at(1, choices, choices.removable())), min(map(total, every)))


def test_the_parts_of_parts_are_split_too():
    g = Network()
    x = g.input("x", [1, 3, 8, 8])
    levels = (g.op("Concat", g.conv(x, 3, 4, gains=600), g.conv(x, 3, 2), axis=1) for _ in "ab")
    rows = (g.op("Reshape", each, np.int64([1, 6, 64])) for each in levels)
    model = g.build(g.op("Concat", *rows, axis=2))
    split = fit(model, on("ethos-u55"), pictures(1)["x"], split_outputs=True)
    assert (split.passed, split.on_cpu) == (True, ())
    assert [info.shape[1] for info in Session(split).outputs] == [4, 2, 4, 2]
