"""Truth tables as people save them give the right classes, or an error that names the cause."""

import shutil
import unicodedata
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from delegate import InputError

NAMES = ["ant", "bee", "black cat"]
LABELS = "\n".join(NAMES)
CLASSES = [2, 0, 1, 1, 2, 0]


def table(header, row):
    lines = [header] if header else []
    for number, index in enumerate(CLASSES):
        hot = [int(index == each) for each in range(3)]
        cells = {
            "n": number,
            "back": len(CLASSES) - 1 - number,
            "file": f"{number}.npy",
            "i": index,
            "name": NAMES[index],
            "fold": number % 2,
            "hot": hot,
            "flag": list(map(bool, hot)),
            "here": Path.cwd(),
        }
        lines.append(row.format(**cells))
    return "\n".join(lines) + "\n"


@pytest.fixture
def samples(samples):
    for number, index in enumerate(CLASSES):
        samples.save(f"set/{number}.npy", index)
    return samples


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("file,fold,class", "{file},{fold},{i}"),
        ("file fold class", "{file} {fold} {i}"),
        ("Fold;Class ID;File name;Note", "{fold};{i};{file};"),
        ("My set,,\n\nfile,speaker,label", "{file},,{i}"),
        ("file,fold,digit", "{file},{fold},{i}"),
        ("file,predicted_label,true_label", "{file},{fold},{i}.0"),
        ("filename,fold,target,category", "{file},{fold},{i},{name}"),
        ("file,is_noisy,is_long,label", "{file},{fold},{hot[0]},{i}"),
        (",file,class", "{back},{file},{i}"),
        (",id,digit", "{back},{n},{i}"),
        (",Unnamed: 0,file,class", "{n},{back},{file},{i}"),
        (",class", "{file},{i}"),
        ("", "{n},{file},{i}"),
        ("file,class", "{file},{i:.18e}"),
        ("class,file", "{i},{file}"),
        ("label,id", "{i},{n}"),
        ("", "{i},{file}"),
        ("", "{i} {file}"),
        ("", "{here}/set/{file},{i}"),
        ("", "{i};{here}/set/{file}"),
        ("", r"C:\Users\Ann\set\{file},{i}"),
        ("", "../data/set/{file},{i}"),
        ("file,0,1,2", "{file},{hot[0]},{hot[1]},{hot[2]}"),
        ("file,class_2,class_0,class_1", "{file},{flag[2]},{flag[0]},{flag[1]}"),
        ("", "{file},{hot[0]},{hot[1]},{hot[2]}"),
    ],
)
def test_a_table_of_numbers(samples, header, row):
    assert samples.top1(truth=table(header, row)) == 1


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("file,fold,class", "{file},{fold},{name}"),
        ("filename,fold,target,category", "{file},{fold},{i},{name}"),
        ("", "{name},{file}"),
        ("", "{name} {file}"),
        ("file class", "{file} {name}"),
        ("file,Black Cat,ant,bee", "{file},{hot[2]},{hot[0]},{hot[1]}"),
        (",file,fold,bee,ant,black cat", "{n},{file},{fold},{hot[1]}.0,{hot[0]}.0,{hot[2]}.0"),
        ("file,label_ant,label_bee,label_black cat", "{file},{flag[0]},{flag[1]},{flag[2]}"),
    ],
)
def test_a_table_of_names(samples, header, row):
    assert samples.top1(truth=table(header, row), labels=LABELS) == 1


@pytest.mark.parametrize(
    ("header", "row", "words"),
    [
        ("", "{file},{fold},{i}", "columns 2 and 3 holds the classes; add a header"),
        ("file,group,kind", "{file},{fold},{i}", '"group" and "kind" .* the heading "class"'),
        ("file,fold", "{file},{fold}", "no column holds the classes"),
        ("file,fold,class", "{file},{fold},{name}", "a name needs --labels"),
        ("file,label,class", "{file},{fold},{i}", '"label" and "class" give different classes'),
        ("file,group,class", "{back},{file},{fold},{i}", "not clear which"),
        ("file,ant,bee,cat", "{file},{hot[0]},{hot[1]},{hot[2]}", '"ant".* needs --labels'),
        ("file,1,2,3", "{file},{hot[0]},{hot[1]},{hot[2]}", "count from 0"),
        ("file,0,1,2", "{file},1,{hot[1]},{hot[2]}", "line 2 has a 1 in 2 columns"),
        ("", "{file},{hot[0]},{hot[1]}", "2 columns of 0 and 1 for 3 classes"),
        ("", "{n},{back}", "columns 1 and 2 could name the files"),
        ("", "/data/train/{file},{i}", "no row has a class and a file of set"),
        ("file,class,note", "{file},,{i}", "line 2: .* needs one class"),
    ],
)
def test_a_table_that_is_in_doubt_is_refused(samples, header, row, words):
    with pytest.raises(InputError, match=words):
        samples.top1(truth=table(header, row))


def test_numbers_and_names_that_disagree_are_refused(samples):
    truth = table("file,class_id,class", "{file},{i},{name}")
    with pytest.raises(InputError, match="give different classes"):
        samples.top1(truth=truth, labels="bee\nant\nblack cat")


def test_a_path_to_another_file_of_the_same_name_is_refused(samples):
    shutil.copytree("set", "other/set")
    truth = table("", "{here}/other/set/{file},{i}")
    assert samples.top1(truth=truth) == 1
    samples.save("other/set/3.npy", 0)
    with pytest.raises(InputError, match=r"line 4: .*3.npy\" is no file in set"):
        samples.top1(truth=truth)


@pytest.mark.parametrize(("on_disk", "in_table"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_names_in_either_unicode_form(samples, on_disk, in_table):
    samples.save(unicodedata.normalize(on_disk, "set/café.npy"), 1)
    truth = table("", "{file},{i}") + unicodedata.normalize(in_table, "café.npy,Bär\n")
    labels = unicodedata.normalize(on_disk, "ant\nbär\ncat")
    assert samples.top1(truth=truth, labels=labels) == 1


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(
    columns=st.permutations(
        [("path", "{file}"), ("label", "{i}"), ("fold", "{fold}"), ("take", "{back}"), ("note", "")]
    ),
    separator=st.sampled_from(",;\t|"),
)
def test_the_order_of_the_columns_does_not_matter(samples, columns, separator):
    header, row = (separator.join(cells) for cells in zip(*columns, strict=True))
    assert samples.top1(truth=table(header, row)) == 1
