"""A label list gets more names as its owner would have written them."""

import json

import pytest
import yaml

from saecli.data.label_edits import with_names

NAMES = ("tabby cat", "cat", "dog", "ant", "sea-lion", *"abcdef")


def numbers(names):
    return {name: number for number, name in enumerate(names)}


def lines(row, top="", first=0, end="\n"):
    return lambda names: (
        top + "".join(row.format(n, name) + end for n, name in enumerate(names, first))
    )


FORMS = {
    "plain": lines("{1}", "# ours\n"),
    "windows": lines("{1}", end="\r\n"),
    "numbered": lines("{} {}"),
    "from one": lines("{}: {}", first=1),
    "table": lines("{};{}", "id;name\n"),
    "index last": lines('"{1}",{0}', "name,index\n"),
    "python": lambda names: f"CLASSES = {list(names)}\n",
    "python map": lambda names: f"{numbers(names)}",
    "json": lambda names: json.dumps(names, indent=1) + "\n",
    "json map": lambda names: json.dumps(numbers(names)),
    "records": lambda names: json.dumps([{"id": n, "name": x} for n, x in enumerate(names)]),
    "data.yaml": lambda names: f"nc: {len(names)}\nnames: {list(names)}\npath: ../data  # ours\n",
    "yaml map": lambda names: yaml.dump({"names": dict(enumerate(names)), "val": "images/val"}),
    "config.json": lambda names: json.dumps(
        {"id2label": dict(enumerate(names)), "label2id": numbers(names), "num_labels": len(names)},
        indent=2,
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("old", "new"), [(2, 3), (3, 5), (9, 11)])
def test_a_list_keeps_its_form(form, old, new):
    write = FORMS[form]
    assert with_names(write(NAMES[:old]), NAMES[:old], NAMES[:new]) == write(NAMES[:new])


def test_a_sorted_configuration_gets_the_name_in_both_maps():
    config = {"id2label": dict(enumerate(NAMES[:4])), "label2id": numbers(NAMES[:4]), "heads": 4}
    found = json.loads(with_names(json.dumps(config, sort_keys=True), NAMES[:4], NAMES[:5]))
    assert (found["label2id"], found["heads"]) == (numbers(NAMES[:5]), 4)


@pytest.mark.parametrize("row", ["{},{},red", "{},{},70"])
def test_no_fact_about_the_new_class_is_made_up(row):
    assert with_names(lines(row, "id,name,more\n")(NAMES[:3]), NAMES[:3], NAMES[:4]) is None
