"""Label lists that have a header, or more columns than a number and a name."""

import pytest

from delegate import InputError


def fill(samples, names=("ant", "bee", "black cat")):
    for index, name in enumerate(names):
        samples.save(f"set/{name}/a.npy", index)


@pytest.mark.parametrize(
    "labels",
    [
        "id,name,legs\n0,ant,6\n1,bee,6\n2,black cat,4",
        'index,mid,display_name\n0,/m/01,ant\n1,/m/02,bee\n2,/m/03,"black cat"',
        "Name;ID;Note\nblack cat;2;\nant;0;small, red\nbee;1;\n;;",
        ",id,name\n0,2,black cat\n1,0,ant\n2,1,bee",
        "My classes\n\nlabel\tname\tcount\n0\tant\t9\n1\tbee\t8\n2\tblack cat\t7",
        "name,colour\nant,red\nbee,yellow\nblack cat,black",
        "name,train_id\nblack cat,2\nant,0\nbee,1",
        "id,species,legs\n0,ant,6\n1,bee,6\n2,black cat,4",
        "0,ant,6\n1,bee,6\n2,black cat,4",
        "name\nant\nbee\nblack cat",
    ],
)
def test_the_names_are_found(samples, labels):
    fill(samples)
    assert samples.top1(labels=labels) == 1


@pytest.mark.parametrize("row", ["{1}", "{0},{1}", "{0}: {1}", '{0},"{1}",x'])
def test_a_name_may_hold_commas(samples, row):
    names = ["target, mark", "tench, Tinca tinca", "hen, chicken"]
    fill(samples, names)
    assert samples.top1(labels="\n".join(row.format(*each) for each in enumerate(names))) == 1


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ("id,english,latin\n0,ant,a\n1,bee,b\n2,black cat,c", 'call that one "name"'),
        ("id,legs\n0,6\n1,6\n2,4", 'call that one "name"'),
        ("index,id,name\n0,1,bee\n1,0,ant\n2,2,black cat", "number the classes differently"),
        ("id,name,legs\n0,ant,6\n1,bee,6\n1,black cat,4", "line 4 gives class 1 a second name"),
        ("id,name,legs\n1,bee,6\n0,ant,6\n?,black cat,4", 'line 4: the id "\\?" is no number'),
        ("id,name,legs\n7,ant,6\n3,bee,6\n5,black cat,4", "numbered 3 to 7"),
    ],
)
def test_a_list_that_is_in_doubt_is_refused(samples, labels, words):
    fill(samples)
    with pytest.raises(InputError, match=words):
        samples.top1(labels=labels)
