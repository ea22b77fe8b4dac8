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


REORDERED = (*NAMES[:3], NAMES[5], *NAMES[3:5])


@pytest.mark.parametrize("form", FORMS)
def test_a_list_that_foresees_classes_takes_another_order(form):
    edited, wanted = (
        with_names(FORMS[form](NAMES[:6]), NAMES[:6], REORDERED),
        FORMS[form](REORDERED),
    )
    read = json.loads if "json" in form else str
    assert read(edited) == read(wanted)


def test_a_name_never_moves_away_from_the_facts_in_its_row():
    text = lines("{},{},red", "id,name,more\n")(NAMES[:6])
    assert with_names(text, NAMES[:6], REORDERED) is None


@pytest.mark.parametrize(
    "dump", [json.dumps, lambda content: yaml.dump(content, default_flow_style=None)]
)
@pytest.mark.parametrize("new", [NAMES[:7], REORDERED])
def test_other_lists_and_paths_stay_as_they_are(dump, new):
    others = {"allowed": [*NAMES[:6]], "blocked": [*NAMES[4:6]], "path": "data/ant/images"}
    edited = with_names(dump(others | {"names": [*NAMES[:6]]}), NAMES[:6], new)
    assert yaml.safe_load(edited) == others | {"names": [*new]}


def test_a_name_that_yaml_would_take_for_something_else_isnt_written_bare():
    assert with_names("names: [cat, dog]\n", ("cat", "dog"), ("cat", "dog", "no")) is None
