"""`make data`, against a server of our own, and what a test does without its data."""

import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from tests.support import data


@pytest.fixture
def site(tmp_path):
    (root := tmp_path / "site").mkdir()
    (root / "m.bin").write_bytes(b"weights")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=root)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def entry(site, content):
    sha256 = hashlib.sha256(content).hexdigest()
    return {"file": "models/a/m.tflite", "url": f"{site}/m.bin", "sha256": sha256}


def test_a_file_is_fetched_and_a_damaged_copy_replaced(site, tmp_path):
    entries, path = [entry(site, b"weights"), {"file": "x", "made": "by hand"}], "models/a/m.tflite"
    for _ in range(2):
        data.download(entries, tmp_path)
        assert (tmp_path / path).read_bytes() == b"weights"
        (tmp_path / path).write_bytes(b"cut")


def test_a_file_with_another_hash_is_not_kept(site, tmp_path):
    with pytest.raises(ValueError, match="does not match"):
        data.download([entry(site, b"other weights")], tmp_path)
    assert not list((tmp_path / "models" / "a").iterdir())


@pytest.mark.parametrize("entry", [e for e in data.FILES if "url" in e], ids=lambda e: e["file"])
def test_the_data_has_the_listed_hashes(entry):
    content = data.data_file(entry["file"]).read_bytes()
    assert hashlib.sha256(content).hexdigest() == entry["sha256"]


@pytest.mark.parametrize(("switch", "outcome"), [("", pytest.skip), ("1", pytest.fail)])
def test_missing_data_skips_or_fails(monkeypatch, switch, outcome):
    monkeypatch.setenv("DELEGATE_REQUIRE_TEST_DATA", switch)
    with pytest.raises(outcome.Exception, match="run `make data`"):
        data.model_file("absent.tflite")
