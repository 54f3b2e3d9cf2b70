"""Writing the page, and using it in headless Chromium with no network."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from accelerator_server import SimulatedDevice
from delegate import ConfigError, Delegate
from delegate.reports import compare, estimate, explain, write_html
from delegate.testing import ModelBuilder
from delegate.text import printable
from tests.reports.browser import box
from tests.reports.planted import Planted
from tests.support.data import model_file

pytestmark = pytest.mark.slow

ODD_NAMES = [
    "</script><script>document.title='taken'</script>",
    "<img src=x onerror=\"document.title='taken'\"><!--",
    "[bold red]{{ 7 * 7 }}[/] &amp; '\"",
    "\x1b[2J\x1b]0;title\x07\n\u202e\u2028\x9b",
]


def data_of(path):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', path.read_text())[1])


def chain(names, op="NEG"):
    builder = ModelBuilder()
    x = builder.input("x", [1, 4])
    for name in names:
        x = builder.op(op, x, name=name)
    return builder.build(x)


def split():
    """0 DEQUANTIZE of a constant, 1 MUL, 2 TANH, 3 SQUARED_DIFFERENCE."""
    b = ModelBuilder()
    weights = b.op("DEQUANTIZE", b.constant(np.int8([1, 2, 3, 4]), scale=0.5), name="weights")
    scaled = b.op("MUL", b.input("x", [1, 4]), weights, name="scaled")
    return b.build(b.op("SQUARED_DIFFERENCE", b.op("TANH", scaled, name="gate"), scaled))


def test_a_click_and_a_search(visit, profile):
    npu = Delegate(SimulatedDevice(profile(without=["SQUARED_DIFFERENCE"])), exclude=["TANH"])
    page = visit(explain(split(), npu))
    card = page.locator("#card")
    assert [page.locator(f".box.{kind}").count() for kind in ("device", "cpu", "port")] == [2, 1, 2]
    fills = page.eval_on_selector_all(".box rect", "all => all.map(r => getComputedStyle(r).fill)")
    assert len(set(fills)) == 3
    expect(page.locator("#blockers")).to_contain_text("partitions 2 → 1")

    box(page, 3).click()
    expect(card).to_contain_text(re.compile(r"partition 1.*\[1, 4\].*SUB.*MUL.*refused.*accepted"))
    page.fill("#search", "GATE")
    assert page.locator("#results .row").all_inner_texts() == ["#2 TANH gate"]
    page.press("#search", "Enter")
    expect(card).to_contain_text("the exclude option keeps it on the CPU")
    expect(box(page, 2)).to_have_class(re.compile("chosen"))
    expect(box(page, 1)).to_have_class(re.compile("faded"))

    page.fill("#search", "weights")
    page.click("#results .row")
    expect(card).to_contain_text(re.compile("#0 DEQUANTIZE.*not drawn.*#1 MUL scaled"))
    page.fill("#search", "exclude option")
    assert (
        page.locator("#results .row")
        .all_inner_texts()[0]
        .startswith("#2 TANH gate\nwhy: the exclude")
    )
    page.keyboard.press("Escape")
    expect(page.locator(".faded")).to_have_count(0)


def test_an_outline_holds_only_its_partition(visit):
    page = visit(explain(chain("abcd"), Delegate(SimulatedDevice("reference"), exclude=[2])))
    outlined = page.evaluate(
        """() => [0, 1, 2, 3].map((id) => {
            const {e: x, f: y} = document.querySelector(`.box[data-id="${id}"]`)
                .transform.baseVal[0].matrix;
            return document.querySelector(".rim").isPointInStroke(new DOMPoint(x - 5, y + 26));
        })"""
    )
    assert outlined == [True, True, False, True]


def test_cost_is_the_estimate_s(visit):
    b = ModelBuilder()
    x = b.input("x", [1, 8, 8, 4], np.int8, scale=0.1)
    model, npu = b.build(b.op("ADD", x, x, scale=0.2)), Delegate(SimulatedDevice("ethos-u55"))
    cost = estimate(model, npu)
    page = visit(explain(model, npu), estimate=cost)
    box(page, 0).click()
    expect(page.locator("#card")).to_contain_text(f"{cost.nodes[0].estimated_cycles:,} cycles")


@pytest.mark.parametrize("report", [explain, compare])
def test_names_stay_text(visit, tmp_path, report):
    (path := tmp_path / "<b onclick=x>&amp;.tflite").write_bytes(chain(ODD_NAMES[::-1]))
    page = visit(report(path, Delegate(SimulatedDevice("reference"), exclude=[1])))
    for node_id, name in enumerate(reversed(ODD_NAMES)):
        box(page, node_id).click()
        assert page.text_content("#name") == printable(name)
    page.fill("#search", "</script>")
    expect(page.locator("#results .row").first).to_contain_text(ODD_NAMES[0])
    data = ", with random input with seed 0" if report is compare else ""
    assert page.title() == f"{path.name} on reference{data}"
    assert (page.locator("script").count(), page.locator("img, [onclick]").count()) == (2, 0)
    assert all(map(str.isprintable, (tmp_path / "page.html").read_text().split("\n")))


@pytest.mark.parametrize(("wrong", "words"), [(0.5, "largest 0.5"), (np.nan, "4 NaN")])
def test_the_plot_marks_the_first_divergence(visit, wrong, words):
    device = Planted("reference", 2, 5, lambda x: x + np.float32(wrong))
    page = visit(compare(chain("abcde"), Delegate(device), np.float32([[1, 2, 3, 4]])))
    expect(page.locator("#card")).to_contain_text(re.compile(f"#2 NEG.*Diverges.*{words}"))
    expect(box(page, 2)).to_have_class(re.compile("diverges"))
    points = [page.locator(f'#plot .total[data-id="{i}"]').bounding_box() for i in range(5)]
    assert points[0]["y"] == points[1]["y"] > points[2]["y"] == points[4]["y"]
    marker = page.locator("#plot line.first").bounding_box()
    assert points[2]["x"] < marker["x"] < points[2]["x"] + points[2]["width"]
    page.click('#plot .own[data-id="0"]')
    expect(page.locator("#card")).to_contain_text(re.compile("#0 NEG.*own error is within"))


def test_subgraphs_have_frames_and_callers_lead_to_them(visit):
    b = ModelBuilder()
    for op in ("ABS", "NEG"):
        branch = b.subgraph()
        branch.output(branch.op(op, branch.input("x", [8])))
    inputs = [b.input("flag", [1], "bool"), b.input("x", [8])]
    b.output(*b.node("IF", inputs, [b.tensor([8])], then_subgraph_index=1, else_subgraph_index=2))
    b.signature("main")
    page = visit(explain(b.build(), Delegate(SimulatedDevice("reference"))))
    titles = [
        "Subgraph 0: signature main",
        "Subgraph 1: then branch of #0 IF",
        "Subgraph 2: else branch of #0 IF",
    ]
    assert page.locator("#subgraphs option").all_text_contents() == titles
    page.click(".box.host")
    page.click("#card >> text=Subgraph 2")
    expect(box(page, 2)).to_be_in_viewport()
    expect(box(page, 0)).not_to_be_in_viewport()
    assert page.input_value("#subgraphs") == titles[2]
    page.click(f".title >> text={titles[2]}")
    expect(box(page, 0)).to_be_in_viewport()


def test_two_thousand_nodes(visit):
    page = visit(explain(chain(f"layer{i}" for i in range(2000)), None))
    assert 5 < page.locator(".box").count() < 100
    page.fill("#search", "layer1777")
    page.press("#search", "Enter")
    before = box(page, 1777).bounding_box()
    expect(box(page, 1777)).to_be_in_viewport()

    start = box(page, 1778).bounding_box()
    page.mouse.move(start["x"] + 9, start["y"] + 9)
    page.mouse.down()
    page.mouse.move(start["x"] + 9, start["y"] - 91)
    page.mouse.up()
    assert box(page, 1777).bounding_box()["y"] == pytest.approx(before["y"] - 100, abs=1)
    assert page.text_content("#name") == "layer1777"  # a drag is no click
    page.click("#in")
    assert box(page, 1777).bounding_box()["width"] == pytest.approx(before["width"] * 1.4, abs=2)
    page.click("#overview", position={"x": 9, "y": 0})
    expect(box(page, 1)).to_be_in_viewport()


def test_a_model_without_nodes(visit):
    page = visit(compare(chain([]), None))
    assert page.locator(".box .op").all_text_contents() == ["Input", "Output"]


def test_the_page_of_a_comparison_names_its_data(cli, tmp_path):
    (model := tmp_path / "m.tflite").write_bytes(chain("a"))
    np.save(one := tmp_path / "one.npy", np.ones((1, 4), np.float32))
    np.save(many := tmp_path / "many.npy", np.ones((3, 1, 4), np.float32))
    page = tmp_path / "page.html"
    for flags, name in [
        (["--input", f"x={one}"], "one.npy"),
        (["--data", many], "many.npy"),
        (["--data", many, "--sample", 2], "many.npy, sample 2"),
        ([], "random input with seed 0"),
    ]:
        assert cli("compare --device cpu --html", page, model, *flags)[0] == 0
        assert f"Data: {name}<" in page.read_text()
        assert str(tmp_path) not in page.read_text()


def test_a_failure_leaves_the_old_page(tmp_path, mocker):
    result, npu = explain(split(), None), Delegate(SimulatedDevice("reference"))
    write_html(result, path := tmp_path / "page.html")
    old = path.read_bytes()
    with pytest.raises(ConfigError, match="not a Plan"):
        write_html(result.plan, path)
    with pytest.raises(ConfigError, match="same model on the same device"):
        write_html(result, path, estimate=estimate(split(), npu))
    mocker.patch.object(Path, "write_bytes", side_effect=OSError(28, "No space left"))
    with pytest.raises(ConfigError, match=r"page\.html: cannot write it: No space left"):
        write_html(result, path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], old)


@pytest.mark.parametrize("command", ["explain", "compare"])
def test_the_commands(command, tmp_path, monkeypatch, cli, address):
    monkeypatch.chdir(tmp_path)
    Path("m.tflite").write_bytes(split())

    def call(*words):
        return cli(command, "m.tflite", *words)

    status, out, _ = call("--device", address, "--exclude", "TANH", "--json", "--html", "p.html")
    drawn = data_of(Path("p.html"))
    placements = [node["placement"] for node in json.loads(out)["nodes"]]
    assert (status, placements[1:]) == (0, ["device", "cpu", "device"])
    assert [card["placement"] for card in drawn["cards"][:4]] == placements
    assert {(a, b) for a, b, _ in drawn["edges"]} == {
        (4, 1),
        (0, 1),
        (1, 2),
        (2, 3),
        (1, 3),
        (3, 5),
    }
    assert 'content="default-src &#39;none&#39;; script-src' in Path("p.html").read_text()

    status, _, message = call("--device", "cpu", "--html", "missing/p.html")
    assert (status, "missing/p.html: cannot write it" in message) == (2, True)
    if command == "explain":
        status, _, message = call("--device", "cpu", "--device", address, "--html", "p.html")
        assert (status, "one device" in message) == (2, True)


@pytest.mark.parametrize(
    "name",
    [
        "tflite/toy_transformer_kv_cache_multi_signature.tflite",
        "onnx/silero_vad.onnx",  # some of its branches are ruled out by constants
        "onnx/derived_ultraface_slim_qdq_int8.onnx",
        "nnef/converted_mnist_cntk",
    ],
)
def test_real_models_draw_what_computes(name, tmp_path):
    model, npu = model_file(name), Delegate(SimulatedDevice("ethos-u55"))
    result = explain(model, npu)
    write_html(result, tmp_path / "p.html", estimate=estimate(model, npu))
    drawn = set(map(int, data_of(tmp_path / "p.html")["places"]))
    assert {i for i, work in enumerate(result.node_work) if work} < drawn
    assert drawn.isdisjoint(node.id for node in result.plan.nodes if node.placement == "folded")
