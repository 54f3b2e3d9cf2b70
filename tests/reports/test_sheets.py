"""The pages that are tables and plots: scores, fits and the choice of a chip."""

import re
from pathlib import Path

import numpy as np
import pytest

from delegate.reports.html.sheets import write_sheet
from delegate.reports.naming import source_name
from delegate.reports.sheet import Section, Sheet
from tests.reports.phone import looks_without_colour, on_a_phone
from tests.reports.test_choosing_a_chip import three_convolutions


def written(sheet, folder):
    write_sheet(sheet, folder / "page.html")
    return (folder / "page.html").read_text()


def confusion(counts):
    section = Section("Confusion", counts=counts, labels=["cat", "<dog>", "eel"])
    return Sheet("Evaluated.", (), [section])


def test_the_subject_is_in_the_title_and_under_the_headline(tmp_path):
    sheet = Sheet("Evaluated.", (), [], subject=["Model: <a>.onnx", "Data: photos/"])
    page = written(sheet, tmp_path)
    assert "<title>Model: &lt;a&gt;.onnx · Data: photos/ · Evaluated.</title>" in page
    assert re.findall('"subject">(.*)</p>', page) == ["Model: &lt;a&gt;.onnx", "Data: photos/"]


def test_a_source_is_named_without_its_directories(tmp_path, monkeypatch):
    (photos := tmp_path / "photos").mkdir()
    monkeypatch.chdir(photos)
    assert source_name(tmp_path / "net\n.onnx") == "net\\n.onnx"
    assert {source_name(x) for x in (photos, f"{photos}/", ".", Path("a/.."))} == {"photos/"}
    assert source_name(bytes(2048)) == "2.0 KiB in memory"
    assert source_name(np.zeros((3, 2))) == "3 samples in memory (ndarray)"
    assert source_name(x for x in ()) == "samples from an iterable (generator)"


@pytest.mark.parametrize(
    ("counts", "marked", "said"),
    [
        ([[90, 2, 0], [1, 80, 7], [0, 3, 70]], ["7"], "&lt;dog&gt;&#34; is taken for &#34;eel"),
        ([[9, 2, 0], [1, 8, 2], [0, 0, 7]], ["2", "2"], "2 times. It ties with 1 other pair."),
        ([[9, 0, 0], [0, 8, 0], [0, 0, 7]], [], "No class is taken for another."),
    ],
)
def test_the_worst_confusion_is_marked_and_said(tmp_path, counts, marked, said):
    page = written(confusion(counts), tmp_path)
    assert re.findall(r'worst"><strong>(\d+)', page) == marked
    assert said in page


@pytest.mark.slow
def test_the_page_of_chips_names_the_model_and_draws_no_two_chips_alike(browser, cli, tmp_path):
    (model := tmp_path / "net.tflite").write_bytes(three_convolutions())
    path = tmp_path / "chips.html"
    assert cli("estimate --device ethos-u* --html", path, model)[0] == 0
    page = on_a_phone(browser, path)
    assert len(set(looks_without_colour(page.locator(".plot").last))) == 11
    assert page.title().startswith("Model: net.tflite")
    assert str(tmp_path) not in page.content()


def test_a_page_names_samples_without_their_directories(tmp_path):
    (photos := tmp_path / "photos").mkdir()
    sheet = Sheet("Failed.", [f"{photos}/a.png is blank"], [Section(items=[f"{photos}/b.png"])])
    write_sheet(sheet, tmp_path / "page.html", [f"{photos}/", None])
    page = (tmp_path / "page.html").read_text()
    assert re.findall(r">([^<>]+\.png)", page) == ["photos/a.png", "photos/b.png"]
