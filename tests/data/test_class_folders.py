"""A folder for each class, also beneath or above other folders."""

import unicodedata

import pytest

from delegate import InputError

NAMES = ["ant", "bee", "cat"]
LABELS = "\n".join(NAMES)


def fill(samples, pattern):
    for number in range(6):
        index, fold = number % 3, number % 2
        folder = pattern.format(i=index, name=NAMES[index], fold=fold)
        samples.save(f"set/{folder}/{number}.npy", index)


@pytest.mark.parametrize("pattern", ["{i}", "0/{i}", "test/{i}", "{i}/images", "{i}/{i}"])
def test_numbered_folders(samples, pattern):
    fill(samples, pattern)
    assert samples.top1() == 1


@pytest.mark.parametrize("pattern", ["0/{name}", "{fold}/{name}", "{name}/{fold}", "a/{name}/b"])
def test_named_folders(samples, pattern):
    fill(samples, pattern)
    assert samples.top1(labels=LABELS) == 1


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("0/{name}", "a name needs --labels"),
        ("{fold}/{name}", "not clear which folder of .* --labels, or give --truth"),
        ("{fold}/{i}", "not clear which folder"),
    ],
)
def test_folders_that_are_in_doubt_are_refused(samples, pattern, words):
    fill(samples, pattern)
    with pytest.raises(InputError, match=words):
        samples.top1()


def test_a_file_beside_the_classes_is_named(samples):
    fill(samples, "0/{name}")
    samples.save("set/0/stray.npy", 0)
    with pytest.raises(InputError, match=r"stray.npy\" is in no class's folder"):
        samples.top1(labels=LABELS)


@pytest.mark.parametrize("key", [int, str], ids=["as numbers", "as text"])
def test_folders_0_to_11_need_a_list_of_their_order(samples, key):
    order = sorted(map(str, range(12)), key=key)
    for index, name in enumerate(order):
        samples.save(f"set/{name}/a.npy", index, 12)
    with pytest.raises(InputError, match=r"11 comes before 2; give --labels"):
        samples.top1(12)
    with pytest.raises(InputError, match=r"--labels with the folders' names"):
        samples.top1(12, labels="\n".join("abcdefghijkl"))
    assert samples.top1(12, labels="\n".join(order)) == 1


def test_folders_00_to_11_have_one_order(samples):
    for index in range(12):
        samples.save(f"set/{index:02}/a.npy", index, 12)
    assert samples.top1(12) == 1


def test_folders_in_the_unicode_form_of_macos(samples):
    names = ["éléphant", "Bär", "고양이"]
    for index, name in enumerate(names):
        samples.save(unicodedata.normalize("NFD", f"set/{name}/a.npy"), index)
    assert samples.top1(labels=unicodedata.normalize("NFC", "\n".join(names))) == 1
