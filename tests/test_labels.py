from pathlib import Path

import pytest

from saecli import InputError
from saecli.attacks.overlap import overlapping
from saecli.data.label_files import read_labels
from saecli.data.names import find_class, is_placeholder, match_classes, synonyms


def read(text):
    Path("labels").write_bytes(text.encode())
    return read_labels("labels")


@pytest.mark.parametrize(
    "text",
    [
        "road\npalm tree\nsnake",
        "\ufeffroad\r\n\r\npalm tree \r\nsnake\r\n\r\n",
        "# first release\nroad\npalm tree\nsnake\n",
        "Name\nroad\npalm tree\nsnake\n",
        "0 road\n1 palm tree\n2 snake\n",
        "2: snake\n0: road\n1: palm tree\n",
        "1\troad\n2\tpalm tree\n3\tsnake\n",
        "0,road\n1,palm tree\n2,snake\n",
        "road,0\nsnake,2\npalm tree,1\n",
        'ID;Name\n0;"road"\n;\n1;"palm tree"\n2;"snake"\n',
        "Our classes,,\nindex,label,images\n2,snake,40\n0,road,50\n1,palm tree,50\n",
        '["road", "palm tree", "snake"]',
        '{"2": "snake", "0": "road", "1": "palm tree"}',
        '{"model_type": "vit", "id2label": {"0": "road", "1": "palm tree", "2": "snake"}}',
        '{"snake": 2, "road": 0, "palm tree": 1}',
    ],
)
def test_lists_as_people_keep_them(text):
    assert read(text) == ("road", "palm tree", "snake")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("road\nPalm-Tree\npalm_tree", "more than once"),
        ("0 road\n1 snake\n3 cloud", "lack 2"),
        ("0 road\n1 snake\ncloud", "'cloud' has no index"),
        ("0,road,rue\n1,snake,serpent", "which column"),
        ("n/a,road\n1,snake\n2,cloud", "heading or class 0"),
        (",road\n1,snake\n2,cloud", "heading or class 0"),
        ('// exported\n["road", "snake"]', "keep only the list"),
        ("road", "two or more"),
        ('["road", 7]', "not a class name"),
    ],
)
def test_ambiguous_lists_name_the_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_imagenet_has_two_cranes():
    labels = read("n01440764 tench, Tinca tinca\nn02012849 crane\nn03126707 crane\n")
    assert match_classes(["n03126707", "Tench", "n02012849", "n01443537"], labels) == [2, 0, 1, -1]
    with pytest.raises(InputError, match="n02012849 crane' or 'n03126707 crane"):
        find_class("crane", labels)


def test_typed_names():
    assert find_class("Palm-Tree", ["road", "palm_tree"]) == 1
    with pytest.raises(InputError, match="Did you mean bicycle"):
        find_class("bycicle", ["road", "bicycle"])
    assert synonyms("n01440764") == ["tench", "Tinca tinca"]
    assert [*map(is_placeholder, ["class_0", "17", "n01440764", "cat"])] == [
        True,
        True,
        False,
        False,
    ]


def test_pood_overlap_goes_by_meaning():
    labels = ["bee", "lion", "bus", "sea", "snake", "pickup_truck"]
    pood = ["n02206856", "lions", "school bus", "sea slug", "sea lion", "n02268443", "beer glass"]
    assert "snake doctor" in synonyms(pood[5])  # a dragonfly
    assert overlapping(pood, labels) == {0: "bee", 1: "lion", 2: "bus"}
    assert (
        len(
            overlapping(
                ["roses", "buses", "poppies", "cookies"], ["rose", "bus", "poppy", "cookie"]
            )
        )
        == 4
    )
    assert list(overlapping(pood, labels, keep=["school bus"], drop=["dragonfly"])) == [0, 1, 5]
