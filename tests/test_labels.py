import json
from pathlib import Path

import pytest
from open_clip.zero_shot_metadata import IMAGENET_CLASSNAMES
from torchvision.models import ResNet50_Weights

from saecli import InputError
from saecli.attacks.overlap import overlapping
from saecli.common.names import find_class, imagenet_table, is_placeholder, match_classes, synonyms
from saecli.data.label_files import Clues, parse_labels, read_labels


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
        "{0: 'road',\n 1: 'palm tree',\n 2: 'snake'}",
        "CLASSES = ['road', 'palm tree', 'snake']",
        "path: data\nnames:\n  0: road\n  1: palm tree\n  2: snake\n",
        "road, palm tree, snake",
        '[{"id": 1, "name": "palm tree"}, {"id": 0, "name": "road"}, {"id": 2, "name": "snake"}]',
        '{"snake": 2, "road": 0, "palm tree": 1}',
        '[{"class_id": 2, "name": "snake"}, {"class_id": 0, "name": "road"}, '
        '{"class_id": 1, "name": "palm tree"}]',
        '[{"label": 3, "name": "snake"}, {"label": 1, "name": "road"}, '
        '{"label": 2, "name": "palm tree"}]',
        '[{"id": "r", "name": "road"}, {"id": "p", "name": "palm tree"}, '
        '{"id": "a", "name": "snake"}]',
        '{"class_to_idx": {"snake": 2, "road": 0, "palm tree": 1}}',
        "CLASSES: list[str] = ['road', 'palm tree', 'snake']",
        "CLASSES = ('road', 'palm tree', 'snake')  # in order",
        "from collections import OrderedDict\nC = OrderedDict([(1, 'palm tree'), (0, 'road'), "
        "(2, 'snake')])",
        "- road\n- palm tree\n- snake",
        "---\n1: palm tree\n0: road\n2: snake",
        '[[1, "palm tree"], [0, "road"], [2, "snake"]]',
        "0|road\n1|palm tree\n2|snake",
        "name,count\nroad,3\npalm tree,1\nsnake,2",
        '{"classes": ["snake", "road"], "id2label": ["road", "palm tree", "snake"]}',
        "[road, palm tree, snake]",
        "id2label:\n  # by output\n  '1': palm tree\n  '0': road\n  '2': snake",
        "'1': palm tree\n'0': road\n'2': snake",
        "snake 2\nroad 0\npalm tree 1",
        "snake: 2\nroad: 0\npalm tree: 1",
    ],
)
def test_lists_as_people_keep_them(text):
    assert read(text) == ("road", "palm tree", "snake")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("object\nroad\nsnake", "heading or the first class"),
        ("0 road\n1 snake\n3 cloud", "lack 2"),
        ("0 road\n1 snake\ncloud", "'cloud' has no index"),
        ("0,road,rue\n1,snake,serpent", "which column"),
        ("n/a,road\n1,snake\n2,cloud", "heading or class 0"),
        (",road\n1,snake\n2,cloud", "heading or class 0"),
        ('// exported\n["road", "snake"]', "keep only the list"),
        ('// exported\n[{"name": "road"}, {"name": "snake"}]', "keep only the list"),
        ('[{"name": "road"}, {"name": null}]', "has no name"),
        ("road", "two or more"),
        ("index,name", "no class names"),
        ("index\n0\n1", "no class names"),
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
    assert [find_class(name, ["Cardigan", "cardigan"]) for name in ("cardigan", "Cardigan")] == [
        1,
        0,
    ]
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


@pytest.mark.parametrize(
    ("text", "outputs", "classes", "expected"),
    [
        ("object\nbee\ncat", 3, [], "object bee cat"),
        ("object\nbee\ncat", 2, [], "bee cat"),
        ("label\nbee\ncat", 2, ["label", "bee"], "label bee cat"),
        ("background\nbee\ncat", 3, ["bee", "cat"], "background bee cat"),
        ("2 doors\n4 doors\n5 doors", 3, [], "2 doors 4 doors 5 doors"),
        ("1 star\n2 stars\n3 stars", 3, [], "1 star 2 stars 3 stars"),
        ("1 bed\n2 bath", 2, ["1 bed", "2 bath"], "1 bed 2 bath"),
        ("1 bed\n2 bath", 2, ["bed", "bath"], "bed bath"),
        ("grade 0\ngrade 1", 2, [], "grade 0 grade 1"),
        ("Canon 1\nNikon 2", 2, [], "Canon 1 Nikon 2"),
        ("# pens\n#2 pencil\n#tag\nink", 2, ["#tag"], "#2 pencil #tag ink"),
        ("index,name\n1,7\n0,9", 2, [], "9 7"),
        ("[unknown]\nant", 2, [], "[unknown] ant"),
        ("a\n,\nb", 3, [","], "a , b"),
        ("[9, 7]", 2, [], "9 7"),
        ("7 up\n5 alive", 2, [], "7 up 5 alive"),
    ],
)
def test_the_outputs_and_the_data_set_settle_a_reading(text, outputs, classes, expected):
    assert " ".join(parse_labels(text, "list", Clues(lambda: outputs, classes))) == expected


@pytest.mark.parametrize("classes", [["bee", "cat"], ["bee", "cat", "of a later model"]])
def test_an_unknown_title_is_never_taken_for_output_zero(classes):
    with pytest.raises(InputError, match="heading or the first class"):
        parse_labels("\n".join(["Our animals", *classes]), "list", Clues(lambda: 2, classes))


def test_a_repeated_name_matters_only_once_it_is_used():
    labels = read("bee\ncrane\ncrane")
    assert match_classes(["bee"], labels) == [0]
    with pytest.raises(InputError, match="ambiguous"):
        match_classes(["crane"], labels)


def imagenet_lists():
    ids = imagenet_table("imagenet_synsets.txt")
    lemmas, short = [", ".join(synonyms(own)) for own in ids], [synonyms(own)[0] for own in ids]
    yield "\n".join(ids)
    yield "\n".join(lemmas)
    yield "\n".join(f"{own}_{name}" for own, name in zip(ids, short, strict=True))
    yield "\n".join(ResNet50_Weights.DEFAULT.meta["categories"])
    yield "\n".join(["background", *short])
    yield json.dumps(IMAGENET_CLASSNAMES)
    yield json.dumps({n: [own, short[n].replace(" ", "_")] for n, own in enumerate(ids)})
    yield str(dict(enumerate(lemmas))).replace("', ", "',\n ")
    yield "\n".join(f"{n}, {name}" for n, name in enumerate(short))
    yield "\n".join(f"{own} {n + 1} {short[n].replace(' ', '_')}" for n, own in enumerate(ids))


@pytest.mark.parametrize("text", [*imagenet_lists()], ids=lambda text: repr(text[:24]))
def test_imagenets_usual_lists_match_its_folders(text):
    labels = parse_labels(text, "list", Clues(lambda: 1000))
    assert match_classes(imagenet_table("imagenet_synsets.txt"), labels) == [*range(1000)]
    assert [find_class(name, labels) for name in labels] == [*range(1000)]
