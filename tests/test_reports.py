import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from PIL import Image

import saecli
from saecli import Gate, Perturbation, evaluate, find_models, write_html
from saecli.cli.results import publish
from saecli.perturbations.provenance import History
from saecli.report import charts
from saecli.report.audit import audit_report
from saecli.report.result import result_report
from saecli.report.writing import write_report
from tests.support import toy

HOSTILE = "<img src=x onerror=alert(1)> [red]*a*|b $x^$ &amp; \x1b[2J"
SHOWN = HOSTILE.replace("\x1b", "\\x1b")


@pytest.fixture
def hostile():
    """A failed gate whose target class has a name full of markup."""
    names = (toy.NAMES[0], HOSTILE, *toy.NAMES[2:])
    models = find_models(toy.model("<b>1.onnx", 4), toy.model("a|2.onnx"), labels=names)
    delta = Perturbation(toy.delta().delta, HOSTILE, 32)
    return evaluate(models, toy.images(names=names), delta, gate=Gate(max_asr=0.01))


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    from selenium import webdriver

    if not (driver := shutil.which("chromedriver")):
        pytest.skip("chromedriver is not on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage")
    flags = ["--headless", "--no-first-run", f"--user-data-dir={tmp_path_factory.mktemp('user')}"]
    flags += [f"--disable-{name}" for name in quiet] + ["--no-sandbox"] * (os.geteuid() == 0)
    for flag in flags:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


@pytest.mark.slow
def test_the_page_in_a_browser(browser, hostile):
    write_html(hostile, "r.html")
    browser.get(Path("r.html").resolve().as_uri())
    text = browser.find_element("tag name", "body").text
    assert text.startswith(f"Failed: 1 of 1 claim fails, for {SHOWN} at ε 32/255")
    for expected in (f"{hostile.sasr:.1%}", "<b>1.onnx", hostile.models[1].sha256):
        assert expected in text
    images = browser.execute_script("return [...document.images].map(i => [i.src, i.naturalWidth])")
    assert len(images) == 1 + 1 + 2 * 4  # the chart, δ, and the samples
    assert all(source.startswith("data:") and width for source, width in images)
    assert not browser.get_log("browser")
    browser.set_window_size(420, 800)
    overflow = "const e = document.documentElement; return e.scrollWidth - e.clientWidth"
    assert browser.execute_script(overflow) == 0


@pytest.mark.slow
def test_report_compares_results_and_exports_figures(cli, measure, browser):
    figures = [measure()["sasr"]]
    Path("result.json").rename("plain.json")
    figures.append(measure("--defense jpeg --limit 60")["sasr"])
    outputs = "--html c.html --figure f.pdf --figure f.svg --figure f.png"
    outcome = cli(f"report plain.json result.json {outputs} --name plain --name", HOSTILE)
    assert "different test images" in outcome.out
    assert Path("f.pdf").read_bytes().startswith(b"%PDF") and Image.open("f.png").width > 2000
    assert ElementTree.parse("f.svg").getroot().tag.endswith("svg")
    browser.get(Path("c.html").resolve().as_uri())
    text = browser.find_element("tag name", "table").text
    assert SHOWN in " ".join(text.split()) and all(f"{figure:.1%}" in text for figure in figures)


def test_names_stay_text_in_the_terminal_markdown_and_xml(hostile, capfd):
    publish(result_report(hostile), {"markdown": Path("r.md"), "junit": Path("r.xml")})
    assert SHOWN in capfd.readouterr().out
    tokens = MarkdownIt().enable("table").parse(Path("r.md").read_text())
    assert [(t.type, t.content) for t in tokens[1].children] == [
        ("text", f"Failed: 1 of 1 claim fails, for {SHOWN} at ε 32/255 (δ)")
    ]
    assert sum(token.type == "td_open" for token in tokens) == 4 + 2 * 9 + 2 * 4 + 2 * 5
    assert "a|2.onnx" in [token.content for token in tokens]
    assert SHOWN in ElementTree.parse("r.xml").find("testsuite").get("name")


def test_junit_shows_no_inconclusive_check_as_green(measure):
    middle = measure()["sasr"]
    measure(f"--max-asr 0.01 --max-sasr {middle} --min-sasr 0.01 --junit r.xml", expect=1)
    suite = ElementTree.parse("r.xml").find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "errors")] == ["4", "2", "1"]
    cases = list(suite.iter("testcase"))
    assert len({case.get("name") for case in cases}) == 4 and all(case[0].text for case in cases)
    marks = {case.get("name").partition(":")[0]: case[0].tag for case in cases}
    assert marks == {"max-asr": "failure", "max-sasr": "error", "min-sasr": "system-out"}


def test_apply_never_writes_among_other_files(cli, audit):
    assert (
        "isn't an empty folder"
        in cli("apply images --delta delta.safetensors --out pood", expect=2).err
    )


@pytest.mark.slow
def test_the_audits_page_opens_plainly_and_fits_a_phone_and_paper(browser):
    names = (toy.NAMES[0], HOSTILE, *toy.NAMES[2:])
    models = find_models(toy.model("<b>1.onnx", 4), toy.model("a|2.onnx"), labels=names)
    attack = saecli.AttackSettings(target=HOSTILE, clip="none", steps=30)
    found = saecli.audit(
        models, toy.images(names=names), toy.pood(), attack, gate=Gate(max_asr=0.1)
    )
    write_report(audit_report(found, "saecli audit <models>"), "html", Path("r.html"))
    browser.get(Path("r.html").resolve().as_uri())
    text = browser.find_element("tag name", "body").text
    assert f"An attacker who has only <b>1.onnx could make a|2.onnx answer “{SHOWN}”" in text[:400]
    assert (
        text.endswith("saecli audit <models>\nOverrides\nnone") and found.models[0].sha256 in text
    )
    assert len(browser.find_elements("css selector", ".photos img")) == 9
    overflow = "const e = document.documentElement; return e.scrollWidth - e.clientWidth"
    for width, media in ((390, "screen"), (1000, "print")):
        browser.set_window_size(width, 800)
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": media})
        assert browser.execute_script(overflow) == 0
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": ""})


def test_a_loss_below_zero_is_drawn():
    curves = {"loss": [1.0, -2.0, -7.0], "gradient_norm": [3.0, 2.0, 1.0]}
    history = History.model_validate({"steps": [1, 2, 3], "terms": {"surrogate": curves}})
    low, high = charts.optimisation(history).axes[0].get_ylim()
    assert low < -7 and high > 1
