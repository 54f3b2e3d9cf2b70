"""The folder is replaced whole or not at all, and only if nothing is lost."""

import json
import shutil
from pathlib import Path

import pytest

import delegate
from delegate import ConfigError
from tests.toolchain.samples import convolutions

FIRST_FORMAT = Path(__file__).parents[1] / "integration/samples/firmware-v1.json"


def contents(folder):
    return {
        str(path.relative_to(folder)): path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


@pytest.fixture
def earlier(u55, tmp_path):
    delegate.compile(convolutions(count=1), u55, name="old").save(tmp_path / "out")
    return tmp_path / "out"


def test_an_earlier_folder_is_replaced_whole_and_keeps_its_mode(firmware, earlier):
    earlier.chmod(0o710)
    (earlier / "old.c").unlink()
    firmware.save(earlier)
    assert contents(earlier) == firmware.files
    assert earlier.stat().st_mode & 0o777 == 0o710
    assert list(earlier.parent.iterdir()) == [earlier]


def test_a_manifest_of_the_first_format_is_still_ours_and_keeps_its_keys(firmware, tmp_path):
    shutil.copy(FIRST_FORMAT, tmp_path / "manifest.json")
    firmware.save(tmp_path)
    assert contents(tmp_path) == firmware.files
    first, now = json.loads(FIRST_FORMAT.read_text()), firmware.to_dict()
    assert first.keys() <= now.keys()
    assert first["memory"].keys() <= now["memory"].keys()
    for key in ("inputs", "outputs", "op_map"):
        assert first[key][0].keys() <= now[key][0].keys()


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("old.h", "mine", '"old.h" in it has been edited'),
        (".notes", "mine", '".notes" has been added'),
        ("manifest.json", '{"files": {}}', "neither empty nor"),
        ("manifest.json", "[" * 100_000, "neither empty nor"),
    ],
    ids=["edited", "added", "foreign", "damaged"],
)
def test_a_users_work_is_never_replaced(firmware, earlier, name, text, words):
    (earlier / name).write_text(text)
    before = contents(earlier.parent)
    with pytest.raises(ConfigError, match=words):
        firmware.save(earlier)
    assert contents(earlier.parent) == before


def test_nor_is_an_input_a_file_or_the_working_directory(micro, tmp_path, monkeypatch):
    delegate.compile(convolutions(count=1), micro).save(folder := tmp_path / "out")
    again = delegate.compile(folder / "net.tflite", micro)
    with pytest.raises(ConfigError, match="holds the input"):
        again.save(folder)
    with pytest.raises(ConfigError, match="not a folder"):
        again.save(folder / "net.c")
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.chdir(empty)
    with pytest.raises(ConfigError, match="working directory"):
        again.save("../empty")


@pytest.mark.parametrize(("method", "call"), [("write_bytes", 3), ("rename", 1), ("rename", 2)])
def test_an_interrupt_leaves_the_earlier_folder(firmware, earlier, monkeypatch, method, call):
    before, real, calls = contents(earlier.parent), getattr(Path, method), []

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == call:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(Path, method, interrupted)
    with pytest.raises(KeyboardInterrupt):
        firmware.save(earlier)
    assert contents(earlier.parent) == before


def test_an_edited_manifest_is_kept(firmware, earlier):
    path = earlier / "manifest.json"
    path.write_text(path.read_text().replace("{", '{"board": "mine",', 1))
    with pytest.raises(ConfigError, match=r'"manifest\.json" in it has been edited'):
        firmware.save(earlier)


def test_a_build_over_its_limit_does_not_replace_an_earlier_one(cli, earlier, tmp_path):
    (model := tmp_path / "m.tflite").write_bytes(convolutions())
    before = contents(earlier)
    status, _, err = cli("compile --device ethos-u55 --sram 1K -o", earlier, model)
    assert (status, "Kept the earlier" in err, contents(earlier)) == (1, True, before)
