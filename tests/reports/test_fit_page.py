"""The page of a fit, in a real browser."""

import json
import shlex

import numpy as np
import pytest

from delegate import Session
from tests.fitting.networks import normal, two_branches
from tests.reports.phone import looks_without_colour, on_a_phone

pytest.importorskip("ethosu.vela")


@pytest.mark.slow
def test_the_page_shows_the_trade_and_flags_that_give_each_file(browser, cli, tmp_path):
    (tmp_path / "m.onnx").write_bytes(two_branches())
    np.save(tmp_path / "x.npy", normal(1, 40, 1, 8, 128))
    files = tmp_path / "m.onnx", "--calibration", tmp_path / "x.npy", "-o", tmp_path / "m.tflite"
    command = "fit --device ethos-u55 --json"
    status, out, _ = cli(f"{command} --flash 30K", *files, "--html", tmp_path / "fit.html")
    candidates = json.loads(out)["candidates"]
    assert (status, len(candidates) > 4) == (0, True)
    page = on_a_phone(browser, tmp_path / "fit.html")
    assert page.locator(".plot").count() == 2
    for plot in page.locator(".plot").all():
        looks = looks_without_colour(plot)
        assert len(looks) == len(set(looks)) > 1
        assert (plot.locator(".chosen").count(), plot.locator(".tag").count()) == (
            1,
            len(candidates),
        )
    boxes = page.locator(".diagram g")
    assert boxes.count() == len(Session(tmp_path / "m.tflite").plan.nodes)
    shares = [int(text[:-1]) for text in boxes.locator(".percent").all_text_contents()]
    assert sum(shares) == pytest.approx(100, abs=4)
    for other in (each for each in candidates if not each["is_chosen"]):
        assert other["flags"] in page.inner_text("body")
        status, out, _ = cli(command, *files, *shlex.split(other["flags"]))
        again = json.loads(out)
        assert status == 0
        assert again["flash_bytes"] <= 1.06 * other["flash_bytes"]
        assert again["held_out_sqnr"] > other["sqnr"] - 2.5
