"""The report on one evaluation, and on several side by side."""

from pathlib import Path, PurePath

from saecli.common.names import short_name
from saecli.evaluation.result import Result
from saecli.perturbations.base import stretched
from saecli.report import wording
from saecli.report.blocks import (
    Banner,
    Block,
    Chart,
    Facts,
    Heading,
    Paragraph,
    Photo,
    Photos,
    Report,
    Table,
)
from saecli.report.claims import claim_blocks, tally
from saecli.report.forgetting import forgetting_details, forgetting_summary
from saecli.report.wording import percent, span
from saecli.report.writing import charts, write_report

PHOTOS = 4


def write_html(result: Result, path: str | Path) -> None:
    """The report on one result. δ and the samples only appear straight after `evaluate`."""
    write_report(result_report(result), "html", Path(path))


def result_report(result: Result) -> Report:
    checks = result.verdict.checks if result.verdict else ()
    claims = [check for check in checks if check.subject]
    first, last = result.models[0], result.models[-1]
    story = f"With {result.threat.constraint.means}, an attacker could "
    story += result.threat.goal.feat(result.name_of(first), percent(first.asr))
    story += f", and {percent(last.asr)} on {result.name_of(last)}." if result.models[1:] else "."
    name = f"{wording.title(result)} ({PurePath(result.perturbation).stem})"
    summary: list[Block] = [Banner(f"Measured: {name}", story)]
    if result.verdict:
        # Older files hold their verdict as sentences only.
        title = tally(claims) if claims else result.verdict.status.capitalize()
        summary = [Banner(f"{title}, for {name}", story, result.verdict.status)]
        summary += claim_blocks(claims, [check for check in checks if not check.subject])
        summary += [Paragraph(note, "quiet") for note in result.verdict.notes]
    summary.append(releases_table(result))
    summary += [Paragraph(f"{n} {value} ({note})") for n, value, note in wording.headline(result)]
    summary += forgetting_summary(result.recalls, result.baseline_recalls, claims)
    summary.append(Paragraph(" ".join(wording.context(result)), "quiet"))

    limit = next((claim.limit for claim in claims if claim.caps_a_rate), None)
    details: list[Block] = [Paragraph(text, "warning") for text in wording.other_warnings(result)]
    details += [
        Chart(
            lambda: charts().over_releases(result, limit),
            "The attack's rate and the accuracy, by release",
        ),
        *photo_blocks(result, -1),
        Heading("Where the images go"),
        _destinations(result),
        _by_class(result),
        *forgetting_details(result.recalls, result.baseline_recalls),
    ]
    history = result.facts.history
    if history:
        details.append(Heading("The optimisation"))
        details.append(
            Chart(lambda: charts().optimisation(history), "Each term's loss and gradient norm")
        )
        details.append(
            Paragraph("A term with a far smaller gradient has little say in δ.", "quiet")
        )
    return Report(name, summary, [*details, Heading("Provenance"), _provenance(result)], checks)


def releases_table(result: Result) -> Table:
    columns = (
        *("Model", "Classes", "Clean acc.", "Attacked acc.", result.threat.goal.rate),
        *("95% interval", "No δ", "Noise", "Else mostly"),
    )
    rows = [
        (
            result.name_of(model),
            str(model.classes),
            *map(percent, (model.clean_accuracy, model.attacked_accuracy, model.asr)),
            span(model.asr_interval),
            *map(percent, (model.controls.clean, model.controls.noise)),
            wording.other_answers(model, 1),
        )
        for model in result.models
    ]
    legend = (
        "“Attacked acc.” is the accuracy on the attacked images of a model's own classes. “No δ” "
        "and “Noise” are the attack's rate on clean images, and under random noise."
    )
    return Table(columns, rows, legend)


def photo_blocks(result: Result, number: int) -> list[Block]:
    """What the release of that number makes of a few images."""
    if result.pictures is None:
        return []
    samples, release = result.pictures.samples[:PHOTOS], result.name_of(result.models[number])
    groups = [
        (
            Photo(
                each.clean,
                f"Clean {short_name(each.true_class or 'image')} → "
                f"{short_name(each.clean_answers[number])}",
            ),
            Photo(
                each.perturbed,
                f"Attacked → {short_name(each.perturbed_answers[number])}",
                each.hits[number],
            ),
        )
        for each in samples
    ]
    pattern = Photo(
        stretched(samples[0].perturbed.astype(float) - samples[0].clean, result.eps),
        "The change to the first image",
    )
    if result.pictures.delta is not None:
        pattern = Photo(result.pictures.delta, "The perturbation")
    text = (
        f"Test images drawn at random, and what {release} answers. In the last picture, a change "
        "of −ε is black and +ε is white."
    )
    return [Heading("What it looks like"), Photos([*groups, [pattern]]), Paragraph(text, "quiet")]


def _destinations(result: Result) -> Table:
    rows = [
        (
            result.name_of(model),
            percent(model.asr),
            percent(model.still_correct),
            wording.other_answers(model, 5),
        )
        for model in result.models
    ]
    return Table(("Model", "Success", "Own class", "Elsewhere"), rows)


def _by_class(result: Result) -> Table:
    names = dict.fromkeys(name for model in result.models for name in model.asr_by_class)
    easiest_first = sorted(
        names, key=lambda name: -sum(m.asr_by_class.get(name, 0) for m in result.models)
    )
    rows = [
        (short_name(name), *(percent(model.asr_by_class.get(name)) for model in result.models))
        for name in easiest_first
    ]
    columns = "Class", *map(result.name_of, result.models)
    return Table(columns, rows, folded_as="The rate for each class of images, easiest first")


def _provenance(result: Result) -> Facts:
    versions = (f"{name} {version}" for name, version in result.versions.items())
    rows = [
        ("Perturbation", f"{result.perturbation}, SHA-256 {result.perturbation_sha256}"),
        ("Images", f"{result.dataset}, seed {result.seed}, SHA-256 {result.images_sha256}"),
        ("Runtime", ", ".join([result.provider, *versions])),
        *wording.release_facts(result.models),
    ]
    return Facts(rows + wording.attack_facts(result.attack))


def comparison_report(results: dict[str, Result]) -> Report:
    columns = (
        *("Result", "Target", "Attack", "Defense", "Clean acc."),
        *("SASR", "95% interval", "Without f_1", "Last ASR"),
    )
    rows = [
        (
            *(name, wording.title(result), wording.attack_name(result.facts)),
            *(result.models[-1].defense or "none", percent(result.clean_accuracy)),
            *(percent(result.sasr), span(result.sasr_interval)),
            *map(percent, (result.sasr_after_first, result.models[-1].asr)),
        )
        for name, result in results.items()
    ]
    summary: list[Block] = [Banner(f"{len(results)} results compared", wording.INTERVALS)]
    summary += [Paragraph(text, "warning") for text in wording.comparison_caveats(results)]
    summary.append(Table(columns, rows, "Clean accuracy is the mean over the models."))
    chart = Chart(
        lambda: charts().comparison(results), "Each result's rate and accuracy, by release"
    )
    return Report("comparison", summary, [chart])
