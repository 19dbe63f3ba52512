"""The survey's page. `make test-browser` runs the tests that open it."""

import json
import re
import shutil
from dataclasses import replace

import pytest

from continual_prompts import AutoContinualModel, load_images, write_survey_page
from continual_prompts.cli import main
from continual_prompts.reports import survey_page

from .. import tiny
from .test_survey import KNOWN, NEW, heap

AWKWARD = ['=cmd|"x";@y', "</script><img src=x onerror=alert(1)>", "NA"]


def content_of(page):
    return json.loads(re.search(r'id="content">(.*?)</script>', page.read_text())[1])


def test_images_without_files_are_saved_beside_the_page(tmp_path):
    model = tiny.make_model("lora")
    for data in (heap(NEW, 6)[0], tiny.dataset(NEW, 6, seed=1)):
        write_survey_page(model.survey(data), tmp_path / "page.html")
        shown = content_of(tmp_path / "page.html")["images"]
        assert model.embed([shown[str(row)]["file"] for row in range(18)]).equal(model.embed(heap(NEW, 6)[0]))


def test_a_page_of_too_many_scenes_shows_the_most_typical_of_the_largest_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(survey_page, "MAX_SHOWN", 10)
    survey = replace(
        tiny.make_model("lora").survey(heap(NEW)[0]),
        groups=[[0, 1], [*range(30, 10, -1)]],
        nearest_classes=[None, None],
    )
    write_survey_page(survey, tmp_path / "page.html")
    assert [group["images"] for group in content_of(tmp_path / "page.html")["groups"]] == [[0, 1], [*range(30, 22, -1)]]
    assert "by 12 images" in (tmp_path / "page.html").read_text()


def test_a_list_keeps_any_name_that_a_person_typed(tmp_path):
    names = {"'=1+1": "=1+1", "''-x": "'-x", "a;'@b": "a;@b", "'tis": "'tis", "NA": "NA", "a|NA": "a|NA", "0.5": "0.5"}
    files = sorted(tiny.write_folder(tmp_path, ["ant"], len(names)).glob("*/*"))
    rows = [f'"{file}","{cell}",Picked' for file, cell in zip(files, names, strict=True)]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label,surveyed as", *rows]))
    assert load_images(tmp_path / "labels.csv").labels == list(names.values())


@pytest.fixture
def browser():
    """A tab that fails the test on an error, a dialog or a request to the network."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_context().new_page()
        troubles = []
        for event in ("pageerror", "dialog"):
            tab.on(event, lambda trouble: troubles.append(trouble))
        tab.on("request", lambda request: request.url.startswith("http") and troubles.append(request))
        yield tab
        assert not troubles


@pytest.mark.browser
def test_from_a_heap_to_a_learned_model_by_keyboard(browser, tmp_path, base_folders):
    model, page, labels = (str(tmp_path / name) for name in ("model", "page.html", "downloads/labels.csv"))
    known = tiny.write_folder(tmp_path / "known", KNOWN, 16)
    assert main(["learn", model, str(known), "--base", base_folders["vit"], "--method", "lora"]) == 0
    assert main(["rename", model, "ant", '"><b>Ant']) == 0
    folder = tiny.write_folder(tmp_path / 'a "heap";=1\u202f<b>', KNOWN + NEW, 12, seed=1)
    assert main(["survey", model, str(folder), "--report", page, "--budget", "60"]) == 0
    content = content_of(tmp_path / "page.html")
    files = {int(position): image["file"] for position, image in content["images"].items()}
    groups = [[files[position] for position in group["images"]] for group in content["groups"]]
    ant = next(files[position] for position in content["picks"] if "/ant/" in files[position])

    other_tab = browser.context.new_page()
    other_tab.goto(f"file://{page}")
    browser.goto(f"file://{page}")
    keyboard = browser.keyboard
    keyboard.press("Tab")  # past the button, which is off while nothing has a name
    for name in AWKWARD:
        keyboard.type(name)
        for key in ("Tab", "ArrowRight", "Space", "Shift+Tab", "Enter"):  # unticks the second image
            keyboard.press(key)
    other_tab.locator("#picks input").nth([files[one] for one in content["picks"]].index(ant)).fill('"><B>ant ')
    browser.get_by_text("34 image(s)").wait_for()
    browser.reload()
    assert browser.locator("#status").inner_text() == "34 image(s) in 4 class(es)."
    keyboard.press("Tab")
    with browser.expect_download() as download:
        browser.locator("#download").press("Enter")
    download.value.save_as(labels)

    listed = load_images(labels)
    expected = {file: name for name, group in zip(AWKWARD, groups, strict=True) for file in [group[0], *group[2:]]}
    assert dict(zip(listed.sources, listed.labels, strict=True)) == expected | {ant: '"><b>Ant'}
    assert not re.search(r'(^"?|,"|;)[=@]', (tmp_path / "downloads/labels.csv").read_text(), re.MULTILINE)
    assert main(["learn", model, labels]) == 0
    answers = AutoContinualModel.from_pretrained(model).predict([group[1] for group in groups])
    assert [best["label"] for (best,) in answers] == AWKWARD
