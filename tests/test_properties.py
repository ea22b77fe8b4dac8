"""What we parse and compute, over inputs that nobody thought of. Seeded, so they never flake."""

import csv
import io
import json
import unicodedata

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.stats import binomtest

from cil_export.common.metadata import ModelMetadata
from cil_export.common.tensor_files import load_groups, save_groups
from saecli import (
    InputError,
    PerImageAttack,
    Perturbation,
    evaluate,
    find_models,
    load_perturbation,
    load_result,
)
from saecli.common.budget import parse_eps
from saecli.common.intervals import mean_rate_interval, paired_difference, rate_interval
from saecli.common.names import match_classes, name_key
from saecli.common.outputs import folder_names
from saecli.data.dataset import interleave
from saecli.data.label_files import parse_labels
from saecli.evaluation.result import pack, unpack
from saecli.workflows.run_folder import RunFolder
from tests.support import toy

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
WORD = st.text("bdfgkmpqvwzéжλ", min_size=2, max_size=6)
NAMES = st.lists(
    st.lists(WORD, min_size=1, max_size=3).map(" ".join), min_size=2, max_size=9, unique_by=name_key
)
TEXT = st.text(st.characters(codec="utf-8"), min_size=1, max_size=12)


def table(names, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(
        [("id", "name"), *[*enumerate(names)][::-1]]
    )
    return text.getvalue()


@pytest.mark.slow
@given(NAMES, st.sampled_from(",;\t"))
def test_every_way_of_keeping_labels_reads_alike(names, delimiter):
    numbered = dict(enumerate(names))
    for text in (
        "\r\n\r\n".join(names),
        "\n".join(f"{n + 1}: {name}" for n, name in numbered.items()),
        "names:\n" + "\n".join(f"  {n}: {name}" for n, name in numbered.items()),
        table(names, delimiter),
        json.dumps(names),
        f"classes = {numbered}",
    ):
        assert parse_labels(text, "list") == tuple(names)


@given(st.text("ab01 \n,;:\"'[]{}#\t-", max_size=30))
def test_any_label_text_is_read_or_refused(text):
    try:
        names = parse_labels(text, "list")
    except InputError as error:
        assert str(error).startswith("list")
    else:
        assert len(names) > 1 and all(names)


@given(NAMES, st.randoms())
def test_classes_match_by_name_in_any_order_and_spelling(names, random):
    order = random.sample(range(len(names)), len(names))
    respelled = [names[n].upper().replace(" ", random.choice("_- ")) for n in order]
    assert match_classes(respelled, names) == order


@pytest.mark.slow
@given(
    st.lists(TEXT | st.sampled_from(["a/b", "a:b", "A/B", "..", "nul", "é", "e\u0301"]), max_size=8)
)
def test_each_class_gets_a_harmless_folder_of_its_own(names):
    folders = folder_names(names)
    assert len({unicodedata.normalize("NFC", own).casefold() for own in folders}) == len(names)
    assert not [own for own in folders if own.startswith(".") or {*own} & {*"/\\\0"}]


@given(st.integers(-5, 300), st.sampled_from(["{}", "{}/255", " {}.0 / 255 "]))
def test_a_budget_is_whole_levels_or_refused(levels, form):
    if 1 <= levels <= 255:
        assert parse_eps(form.format(levels)) == levels
    else:
        with pytest.raises(InputError):
            parse_eps(form.format(levels))


@given(arrays(bool, st.tuples(st.just(2), st.integers(1, 60))))
def test_intervals_hold_their_estimates(hits):
    count, total = hits.shape[1], int(hits[0].sum())
    assert rate_interval(total, count) == pytest.approx(
        binomtest(total, count).proportion_ci(), abs=1e-9
    )
    low, high = mean_rate_interval(hits, np.ones_like(hits))
    assert 0 <= low <= hits.mean() + 1e-12 and hits.mean() - 1e-12 <= high <= 1
    assert paired_difference(*hits) == pytest.approx(
        [-end for end in paired_difference(*hits[::-1])[::-1]]
    )
    assert np.array_equal(unpack(pack(hits[0]), count), hits[0])


@given(arrays(np.int64, st.integers(1, 80), elements=st.integers(-1, 4)), st.integers(0, 9))
def test_every_prefix_of_a_sample_has_the_classes_in_proportion(labels, seed):
    order = interleave(labels, seed)
    assert sorted(order) == [*range(len(labels))]
    half = labels[order[: len(labels) // 2]]
    for label in set(labels):
        assert abs((half == label).sum() - (labels == label).sum() / 2) <= 3


@given(
    arrays(np.int8, (3, 2, 3), elements=st.integers(-32, 32)),
    TEXT,
    st.integers() | TEXT | st.none(),
)
def test_perturbations_survive_their_files(levels, target, fact):
    Perturbation(levels / np.float32(255), target, 32, {"fact": fact}).save("d.safetensors")
    found = load_perturbation("d.safetensors")
    assert np.array_equal(found.levels, levels.transpose(1, 2, 0))
    assert (found.target, found.eps, found.provenance) == (target, 32, {"fact": fact})
    made = PerImageAttack(toy.generator(levels[0, 0, 0]), (16, 16), target, 32, {"fact": fact})
    made.save("g.onnx")
    assert (load_perturbation("g.onnx").sha256, load_perturbation("g.onnx").target) == (
        made.sha256,
        target,
    )


@given(
    arrays(
        st.sampled_from([np.float32, np.int64]), st.lists(st.integers(0, 3), max_size=3).map(tuple)
    ),
    TEXT,
)
def test_checkpoints_metadata_and_run_folders_survive_their_files(tmp_path, values, text):
    save_groups(tmp_path / "c", {"group": {"a/b": torch.from_numpy(values)}}, note=text)
    groups, facts = load_groups(tmp_path / "c")
    assert groups["group"]["a/b"].numpy().tobytes() == values.tobytes() and facts["note"] == text
    texts = dict.fromkeys(("method", "head", "features", "checkpoint"), text)
    metadata = ModelMetadata(class_names=(text,), future_names=(), task=1, defense=None, **texts)
    assert ModelMetadata.from_properties(metadata.to_properties(), "m") == metadata
    RunFolder(tmp_path).remember(note=text)
    assert RunFolder(tmp_path).remembered().note == text


@settings(max_examples=8)
@given(st.integers(-9, 20), st.integers(2, 9))
def test_results_survive_their_files(levels, per_class):
    models = find_models(toy.model("m.onnx"), labels=toy.NAMES)
    result = evaluate(models, toy.images(per_class), toy.delta(levels))
    result.save("r.json")
    assert load_result("r.json") == result.model_copy(update={"pictures": None})
