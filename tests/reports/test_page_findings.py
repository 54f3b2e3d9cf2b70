"""The page as a place to work in: from a finding to its node, by mouse, finger or key."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from accelerator_server import SimulatedDevice
from delegate import Delegate
from delegate.reports import compare, estimate, explain
from delegate.reports.explaining.findings import share
from delegate.testing import ModelBuilder
from delegate.text import duration
from tests.ops.cases.control import counting_loop
from tests.reports.browser import box
from tests.reports.planted import Planted
from tests.reports.test_choosing_a_chip import with_two_islands
from tests.reports.test_page import chain
from tests.support.data import tflite_path

pytestmark = pytest.mark.slow


def on(device="reference", **options):
    return Delegate(SimulatedDevice(device), **options)


def shared_weights():
    """Two layers read the same quantized weights, and a DEQUANTIZE stands by itself."""
    b = ModelBuilder()
    x, weights = b.input("x", [1, 4]), b.constant(np.ones((4, 4)), "int8", scale=0.5)
    for name in ("first", "second"):
        x = b.op("FULLY_CONNECTED", x, weights, None, name=name)
    return b.build(x, b.op("DEQUANTIZE", b.input("q", [4], "int8", scale=0.5), name="real"))


def fill_of(page, node_id):
    return box(page, node_id).locator("rect").first.evaluate("r => getComputedStyle(r).fill")


def rows(page):
    return [int(row.get_attribute("data-id")) for row in page.locator("#results .row").all()]


def test_an_inserted_dequantize_is_marked_counted_and_leads_to_its_owners(visit):
    page = visit(explain(shared_weights(), on(hybrid="dequantize")))
    expect(page.locator("#changes")).to_contain_text("1 inserted DEQUANTIZE, for 2 nodes")
    assert ["+" in box(page, i).locator(".tag").all_text_contents() for i in range(3)] == [
        True,
        True,
        False,
    ]
    box(page, 1).click()
    assert page.locator("#opened .operation text").all_text_contents() == [
        "+ DEQUANTIZE \N{MULTIPLICATION SIGN}2",
        "FULLY_CONNECTED",
    ]
    page.click("#opened .inserted")
    assert rows(page) == [0, 1]
    page.fill("#search", "dequantize")
    assert rows(page) == [2, 0, 1]
    expect(page.locator("#results .row").last).to_contain_text("emits DEQUANTIZE, inserted for")


def test_conversions_and_inexact_lowerings_are_marked(visit):
    b = ModelBuilder()
    x = b.op("HARD_SWISH", b.input("x", [1, 4], "int8", scale=0.1))
    page = visit(explain(b.build(x), on("nnapi-1.2")))
    assert {"⇄", "≈"} <= set(box(page, 0).locator(".tag").all_text_contents())
    expect(page.locator("#changes")).to_contain_text(
        re.compile("2 conversions.*Inexact", re.DOTALL)
    )


def test_mobilenet_ranks_colours_and_names_its_layers(visit):
    path, npu = tflite_path("mobilenet_v2_224_int8"), on("ethos-u55")
    cost = estimate(path, npu)
    costliest = max(cost.nodes, key=lambda node: node.estimated_cycles).id
    page = visit(explain(path, npu), estimate=cost)
    expect(box(page, 5)).to_contain_text("expanded_conv_2/depthwise")
    page.click("#costliest button")
    expect(page.locator("#card h2")).to_contain_text(f"#{costliest} ")
    assert fill_of(page, costliest) == fill_of(page, costliest + 1)
    page.select_option("#colour", "cost")
    assert fill_of(page, costliest) != fill_of(page, costliest + 1)
    page.click("[data-ranked]")
    assert rows(page)[0] == costliest
    page.fill("#search", "conv_13/project")
    assert "conv_13/project" in page.locator("#results .row").first.inner_text().partition("\n")[0]


def test_nodes_fold_by_module(visit):
    names = [f"net/block{i // 4}/layer{i}" for i in range(12)]
    page = visit(explain(chain(names), on(exclude=[5])))
    page.select_option("#fold", index=1)
    assert [b.get_attribute("class") for b in page.locator(".box:not(.port)").all()] == [
        "box device",
        "box mixed",
        "box device",
    ]
    mixed = page.locator(".box.mixed")
    assert mixed.locator("text").all_text_contents() == [
        "Module",
        "",
        "net/block1",
        "3 device, 1 cpu",
        "",
    ]
    on_device, on_cpu = (mixed.locator(f".share.{p}").bounding_box() for p in ("device", "cpu"))
    assert on_device["width"] > 2 * on_cpu["width"] > 0
    mixed.click()
    expect(page.locator("#card")).to_contain_text(re.compile("net/block1.*3 device, 1 cpu"))
    page.click("text=Open this module")
    assert rows(page) == [4, 5, 6, 7]
    expect(box(page, 5)).to_be_in_viewport()


def test_search_takes_words_and_placements_and_shows_its_place(visit):
    page = visit(explain(chain(["conv a", "conv b", "pool b", "conv cpu"]), on(exclude=[1])))
    for query, wanted in (("cpu", [1]), ("b conv", [1]), ("conv device", [0, 3])):
        page.fill("#search", query)
        assert rows(page) == wanted
    for wanted in ("0", "3"):
        page.press("#search", "Enter")
        expect(page.locator("#results [aria-current]")).to_have_attribute("data-id", wanted)


def test_a_long_list_goes_on(visit):
    page = visit(explain(chain(f"layer{i}" for i in range(300)), None))
    page.fill("#search", "layer")
    page.click("#results .more")
    expect(page.locator("#results .row")).to_have_count(301)  # and the output


def double_click(page, element):
    area = element.bounding_box()
    page.mouse.dblclick(area["x"] + 20, area["y"] + area["height"] / 2)


def test_a_click_leaves_a_long_list_still_and_a_double_click_opens_the_same_node(visit):
    page = visit(explain(chain(f"layer{i}" for i in range(100)), None))
    page.fill("#search", "layer")
    row = page.locator('#results .row[data-id="9"]')
    before = row.bounding_box()
    double_click(page, row)
    assert page.text_content("#card h2") == "#9 NEG"
    assert row.bounding_box() == before
    double_click(page, page.locator('#card .row[data-id="10"]'))  # the next card has a link there
    assert page.text_content("#card h2") == "#10 NEG"
    page.mouse.move(0, 0)
    for _ in range(20):
        page.press("#search", "Enter")
    expect(page.locator("#results [aria-current]")).to_be_in_viewport(ratio=0.9)


def test_the_time_of_a_run_has_the_hosts_part(visit):
    model, npu = with_two_islands(), on("ethos-u55", exclude="FULLY_CONNECTED")
    cost = estimate(model, npu)
    page = visit(explain(model, npu), estimate=cost)
    total, on_device = duration(cost.total_seconds), duration(cost.estimated_seconds)
    assert f"run: {total}, with {on_device} on the device" in page.inner_text("#findings")
    box(page, cost.nodes[0].id).click()
    part = share(cost.nodes[0].estimated_cycles, cost.total_cycles)
    expect(page.locator("#card")).to_contain_text(f"{part} of the run's")


def test_a_page_names_its_model_and_data_and_none_of_their_directories(visit, tmp_path):
    (path := tmp_path / "my net.tflite").write_bytes(chain("ab", "RELU"))
    page = visit(explain(path, on("ethos-u55")))
    assert str(tmp_path) not in page.content()
    expect(page.locator("#advice")).to_contain_text("delegate fit 'my net.tflite' --device")
    page = visit(compare(path, on()), data_name="photos/")
    assert page.title() == "my net.tflite on reference, with photos/"
    expect(page.locator("#subject")).to_have_text("Data: photos/")


def test_the_tolerance_is_for_the_own_error_and_is_plotted(visit):
    device = Planted("reference", 1, 4, lambda x: x * np.float32(1.01))
    page = visit(compare(chain("abcd"), Delegate(device), np.float32([[1, 2, 3, 4]])))
    own, limit = (
        page.locator(f'#plot .{kind}[data-id="1"]').bounding_box()["y"]
        for kind in ("own", "tolerance")
    )
    assert own < limit
    box(page, 2).click()
    expect(page.locator("#card")).to_contain_text(
        re.compile("own error is within.*So far.*no tolerance: 0.01")
    )
    page.select_option("#colour", "error")
    assert fill_of(page, 1) != fill_of(page, 2) == fill_of(page, 3)


def test_a_loops_graphs_are_labelled_and_lead_back(visit):
    b = ModelBuilder()
    x, count = b.input("x", [2]), b.input("count", [], np.int32)
    page = visit(
        explain(b.build(counting_loop(b, x, count, lambda body, x: body.op("TANH", x))), on())
    )
    assert page.locator("#subgraphs option").all_text_contents()[1:] == [
        "Subgraph 1: condition of #0 WHILE",
        "Subgraph 2: body of #0 WHILE",
    ]
    page.fill("#search", "tanh")
    page.press("#search", "Enter")
    page.click("#card >> text=#0 WHILE")
    expect(page.locator("#card h2")).to_have_text("#0 WHILE")


def test_on_a_narrow_screen_advice_brings_its_result_into_view_and_a_pinch_zooms(visit):
    page = visit(explain(chain(f"layer{i}" for i in range(30)), on(exclude=range(1, 30, 4))))
    page.set_viewport_size({"width": 600, "height": 500})
    page.click("#blockers button")
    expect(box(page, 1)).to_be_in_viewport()
    expect(page.locator("#results")).to_be_in_viewport()
    before, touch = box(page, 1).bounding_box(), page.context.new_cdp_session(page)
    for kind, half in (("touchStart", 40), ("touchMove", 60), ("touchMove", 80), ("touchEnd", 0)):
        points = [
            {"x": 300 + side * half, "y": before["y"], "id": side + 1} for side in (-1, 1) if half
        ]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    page.wait_for_function(
        """w => document.querySelector('.box.chosen').getBoundingClientRect().width > w""",
        arg=1.8 * before["width"],
    )


def test_the_keyboard_reaches_a_node_and_its_links(visit):
    page = visit(explain(chain(f"layer{i}" for i in range(150)), None))
    page.fill("#search", "layer")
    page.press("#search", "Enter")
    page.focus("#fit")
    for key in ("Tab", "ArrowDown"):
        page.keyboard.press(key)
    assert (
        box(page, 1).locator(".ring").evaluate("r => getComputedStyle(r).strokeDasharray") != "none"
    )
    for key in ("Enter", "Tab", "Tab", "Enter"):  # its card, what it reads, and what it feeds
        page.keyboard.press(key)
    expect(page.locator("#card h2")).to_have_text("#2 NEG")


def test_reload_and_back_keep_the_selection(visit):
    page = visit(explain(chain("abcd"), None))
    box(page, 1).click()
    box(page, 2).click()
    page.reload()
    expect(page.locator("#card h2")).to_have_text("#2 NEG")
    page.go_back()
    expect(page.locator("#card h2")).to_have_text("#1 NEG")


def test_dark_mode(visit):
    page = visit(explain(chain("ab"), on()))
    light = fill_of(page, 0), page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    dark = fill_of(page, 0), page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert all(
        max(map(int, re.findall(r"\d+", d))) < 100 < min(map(int, re.findall(r"\d+", a)))
        for a, d in zip(light, dark, strict=True)
    )
