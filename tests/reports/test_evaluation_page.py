"""`write_evaluation_page`. The benchmark's page is tested with the benchmark."""

import subprocess
import sys
from dataclasses import replace

import pytest

from continual_prompts.evaluation.report import Coverage
from continual_prompts.reports.pages import write_evaluation_page

from .. import tiny
from ..benchmark.test_benchmark import MARKUP, Page


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory):
    """A report and its folder, in which one of 12 images lies in the wrong class."""
    folder = tmp_path_factory.mktemp("held-out")
    tiny.write_folder(folder, tiny.TASKS[0], 4, seed=1)
    (folder / "bee/0.png").rename(folder / "ant/stray.png")
    model = tiny.teach(tiny.make_model("simplecil"), tiny.TASKS[:1])
    return tiny.trainer_for(model).evaluate(folder, by=[MARKUP] * 12), folder


def test_the_page_shows_the_mistake_and_names_stay_text(evaluated, tmp_path):
    report, folder = evaluated
    calibrated = replace(report, calibrated=Coverage(0.5, 0.8, 0.1))
    write_evaluation_page(calibrated, folder, tmp_path / "page.html", title=MARKUP, by=MARKUP)
    page = Page(tmp_path / "page.html")
    texts = [text.strip() for text in page.texts]
    assert [tag for tag, _ in page.tags if tag in ("img", "svg", "script")] == ["img", "svg"]
    assert texts.count(MARKUP) == 4  # the title, the heading, a column and a row
    assert {"stray.png", "saved threshold", f"By {MARKUP}"} <= set(texts)
    assert "|ant|80.0%|4|5|bee|100.0%|3|3|" in "|".join(filter(None, texts))


def test_a_long_table_unfolds_up_to_its_limit(evaluated, tmp_path):
    report, folder = evaluated
    groups = {f"camera {number}": 1 for number in range(2500)}
    write_evaluation_page(replace(report, per_group=groups, images_per_group=groups), folder, tmp_path / "page.html")
    texts = Page(tmp_path / "page.html").texts
    assert sum(text.startswith("camera ") for text in texts) == 2000
    assert any(text.startswith("1,985 more of 2,500") for text in texts)


def test_other_data_and_other_kinds_of_file_are_refused(evaluated, tmp_path):
    report, folder = evaluated
    with pytest.raises(ValueError, match="data that was evaluated"):
        write_evaluation_page(report, tiny.dataset(tiny.TASKS[0], 4), tmp_path / "page.html")
    with pytest.raises(ValueError, match=r"an \.html file"):
        write_evaluation_page(report, folder, tmp_path / "labels.csv")
    assert not any(tmp_path.iterdir())


def test_matplotlib_waits_until_a_page_is_drawn():
    imports = "sys, continual_prompts.api, continual_prompts.cli.benchmark, continual_prompts.cli.evaluate"
    subprocess.run([sys.executable, "-c", f"import {imports}; sys.exit('matplotlib' in sys.modules)"], check=True)
