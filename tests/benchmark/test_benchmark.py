"""`continual-prompts benchmark`: its figures, its report, resuming, and several processes."""

import base64
import csv
import io
import json
import shutil
import statistics
import sys
from contextlib import contextmanager
from html.parser import HTMLParser
from itertools import count
from types import SimpleNamespace
from xml.etree import ElementTree

import matplotlib
import pytest
import torch
import transformers
from PIL import Image
from pytest import approx
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import balanced_accuracy_score, confusion_matrix, roc_auc_score

from continual_prompts import AutoContinualModel, ContinualModel, ContinualTrainer
from continual_prompts.benchmark import timing
from continual_prompts.benchmark.measures import costs_of
from continual_prompts.benchmark.runner import run_benchmark
from continual_prompts.cli import main
from continual_prompts.data.loading import load_images
from continual_prompts.methods import registry
from continual_prompts.reports import plots
from continual_prompts.reports.pages import write_benchmark_page
from continual_prompts.reports.results import BenchmarkResults, Stage, Timing
from continual_prompts.reports.tables import data_label, tables_of
from continual_prompts.training.checkpoint import Checkpoint
from continual_prompts.utils.metrics import auroc, calibration_error, forgetting

from .. import tiny
from ..training.test_distributed import fork_ranks

MARKUP = "<img src=x onerror=alert(1)> & $x^$"  # which must stay text
NAMES = [MARKUP, "ant", "bee", "cat", "dog", "eel"]
TASK_OF = {name: index // 2 for index, name in enumerate(NAMES)}
RAINBOW = 'method = "rainbow"\nclassifier = "paper"'
VOTING = "batch voting (leaks the task)"
SCIKIT_LEARN_MODULE = "continual_prompts.benchmark.scikit_learn"


@pytest.fixture(scope="module")
def root(tmp_path_factory, base_folders):
    """Data whose test images are mixtures, so that models err, and whose classes differ in size."""
    root = tmp_path_factory.mktemp("benchmark")
    for split in ("train", "test"):
        with (root / f"{split}.csv").open("w", newline="") as file:
            csv.writer(file).writerow(["image", "label"])
            for index, name in enumerate(NAMES):
                for place, image in enumerate(tiny.pictures(name, 4 if split == "train" else 3 + index)):
                    other = tiny.pictures(NAMES[(index + place) % 6], 1)[0]
                    Image.blend(image, other, 0.55 * (split == "test")).save(root / f"{split}-{index}-{place}.png")
                    csv.writer(file).writerow([f"{split}-{index}-{place}.png", name])
    (root / "clip").symlink_to(base_folders["clip"])
    return root


@pytest.fixture
def no_pictures(monkeypatch):
    monkeypatch.setattr(plots, "benchmark_pictures", lambda methods: {})


def command(root, folder, *methods, top="", data=("zoo",), settings="batch_size = 4"):
    text = f"{top}\n[settings]\nbase = '{root / 'clip'}'\nepochs = 2\nprecision = 'fp32'\n{settings}\n"
    text += "".join(f"[[data]]\nname = '{name}'\nsource = '{root}'\ntasks = 3\n" for name in data)
    (recipe := folder.with_suffix(".toml")).write_text(text + "".join(f"[[methods]]\n{one}\n" for one in methods))
    return ["benchmark", str(recipe), "--output", str(folder)]


def benchmark(root, folder, *methods, **options):
    assert main(command(root, folder, *methods, **options)) == 0
    return results_in(folder)


def results_in(folder):
    return json.loads((folder / "results.json").read_text())


def untimed(value, number=float):
    if isinstance(value, float):
        return number(value)
    if isinstance(value, dict):
        timed = ("seconds", "learning", "prediction")
        return {name: untimed(item, number) for name, item in value.items() if name.removesuffix(" (F)") not in timed}
    return [untimed(item, number) for item in value] if isinstance(value, list) else value


@pytest.fixture(scope="module")
def folder(root):
    rainbow = f"{RAINBOW}\nname = '{MARKUP}'\nseeds = [0, 1]"
    protps = 'method = "protps"\nclassifier = "paper"'
    joint = 'method = "simplecil"\nname = "joint"\njoint = true'
    benchmark(root, root / "out", rainbow, protps, joint, top=f"title = '{MARKUP}'\nbatch_voting = true")
    return root / "out"


@pytest.fixture(scope="module")
def results(folder):
    return results_in(folder)


@pytest.fixture(scope="module")
def typed_results(results):
    return BenchmarkResults(**results)


def replace(result, **fields):
    return result.model_copy(update=fields)


def report_files(results, folder):
    write_benchmark_page(results, folder)
    return tiny.files_in(folder)


@pytest.fixture(scope="module")
def asked(root):
    return read_split(root, "test")


def read_split(root, split, names=NAMES):
    """The images of these classes, and their labels."""
    lines = (root / f"{split}.csv").read_text().splitlines()
    rows = [row for row in csv.DictReader(lines) if row["label"] in names]
    images = [root / row["image"] for row in rows]
    labels = [row["label"] for row in rows]
    return images, labels


@contextmanager
def own_registry():
    """A recipe that names scikit-learn registers it, and other tests go through every registered method."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "METHODS", dict(registry.METHODS))
        modules_before = set(sys.modules)
        try:
            yield
        finally:
            if SCIKIT_LEARN_MODULE in sys.modules and SCIKIT_LEARN_MODULE not in modules_before:
                del sys.modules[SCIKIT_LEARN_MODULE]
                del sys.modules["continual_prompts.benchmark"].scikit_learn


def load(folder, run):
    return AutoContinualModel.from_pretrained(folder / run["folder"] / "model")


def test_the_metrics_on_numbers_worked_out_on_paper():
    assert forgetting([[0.7], [0.9, 0.6], [0.5, 0.8, 0.1]]) == approx((0.4 - 0.2) / 2)  # from the best, not the first
    assert auroc(torch.tensor([0.9, 0.5]), torch.tensor([0.5, 0.1, 0.7])) == approx((3 + 1.5) / 6)
    scores = torch.tensor([1.0, 0.95, 0.5, 0.5])
    right = torch.tensor([True, False, True, True])
    assert calibration_error(scores, right) == approx((0.95 + 1) / 4)


def test_the_figures_match_the_saved_models_predictions(folder, results, asked):
    images, truth = asked
    run = results["methods"][1]["runs"][0]
    model = load(folder, run)
    last = run["stages"][-1]
    answers = [best["label"] for (best,) in model.predict(images)]
    tasks, picked = ([TASK_OF[name] for name in names] for names in (truth, answers))

    def accuracy(answers, wanted):
        return statistics.fmean(a == b for a, b in zip(answers, truth, strict=True) if TASK_OF[b] in wanted)

    assert 0 < run["measures"]["final accuracy"] == approx(accuracy(answers, {0, 1, 2})) != 1
    assert run["measures"]["per-class mean"] == approx(balanced_accuracy_score(truth, answers))
    assert last["per_task"] == approx([accuracy(answers, {task}) for task in range(3)])
    assert last["task_confusion"] == confusion_matrix(tasks, picked).tolist()
    assert run["measures"]["right task"] == approx(confusion_matrix(tasks, picked).trace() / len(truth))
    model.undo_task()
    answers = [best["label"] for (best,) in model.predict(images)]
    assert run["stages"][1]["accuracy"] == approx(accuracy(answers, {0, 1}))
    (a,), (b, c), (d, e, _) = (stage["per_task"] for stage in run["stages"])
    assert run["measures"]["forgetting"] == approx((max(a, b) - d + c - e) / 2)
    assert run["measures"]["mean accuracy"] == approx(sum(stage["accuracy"] for stage in run["stages"]) / 3)


def test_unknown_classes_are_those_to_come_halfway(results, asked):
    images, truth = asked
    model = tiny.make_model("simplecil", tiny.make_base("clip"))
    tiny.trainer_for(model).train_task(tiny.dataset(NAMES[:2], 4))
    expected = roc_auc_score(
        [name in NAMES[:2] for name in truth], [best["score"] for (best,) in model.predict(images)]
    )
    assert results["methods"][-1]["summary"]["unknown AUROC"]["mean"] == approx(expected, abs=0.01)


@torch.no_grad()
def test_batch_voting_is_labelled_and_stands_beside_the_honest_figure(folder, results, asked):
    images, truth = asked
    run = results["methods"][0]["runs"][0]
    model = load(folder, run)
    labels = torch.tensor([NAMES.index(name) for name in truth])
    pixels = model.preprocess(images)
    affinity = model.method.affinity(pixels)
    votes = torch.stack([affinity[labels // 2 == task].mean(dim=0) for task in labels // 2])
    for name, right in {
        VOTING: model.method.classify_by(pixels, votes).argmax(dim=1) == labels,
        "final accuracy": model(pixels).logits.argmax(dim=1) == labels,
        "right task": affinity.argmax(dim=1) == labels // 2,
    }.items():
        assert run["measures"][name] == approx(right.double().mean().item())
    assert [VOTING in method["summary"] for method in results["methods"]] == [True, False, False, False]
    assert VOTING in (folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("method", "settings", "votes"), [("dualprompt", {}, [1, 2, 0]), ("l2p", {"selected": 2}, [2, 3, 1])]
)
def test_the_baselines_vote_by_count_and_not_by_strength(method, settings, votes):
    affinity = torch.tensor([[0.9, 0.1, 0.0], [0.1, 0.2, 0.0], [0.0, 0.2, 0.1]])
    assert tiny.first_task_model(method, **settings).method.vote(affinity).tolist() == votes


def test_each_base_model_and_size_has_tables_of_its_own(typed_results, tmp_path):
    *others, baseline = typed_results.methods
    (run,) = baseline.runs
    runs = [replace(run, base={"name": MARKUP}), replace(run, config={"image_size": 8})]
    moved = [replace(baseline, runs=[run]) for run in runs]
    results = replace(typed_results, methods=[*others, *moved])
    tables = tables_of(results.methods)
    assert [len(rows) for rows in tables.values()] == [3, 3, 1, 1, 1, 1]
    assert tables[f"{MARKUP} at 16 px: Costs"][0]["method"] == baseline.name
    assert MARKUP not in report_files(results, tmp_path)["report.html"].decode()


def test_the_results_hold_a_baseline_the_spread_and_every_setting(results):
    rainbow, _, joint, baseline = results["methods"]
    values = [run["measures"]["mean accuracy"] for run in rainbow["runs"]]
    spread = {"mean": sum(values) / 2, "deviation": abs(values[0] - values[1]) / 2**0.5}
    assert rainbow["summary"]["mean accuracy"] == approx(spread)
    assert (baseline["method"], baseline["classifier"]) == ("simplecil", "paper")
    assert joint["summary"]["final accuracy"] == baseline["summary"]["final accuracy"]  # class means forget nothing
    assert len(joint["runs"][0]["stages"]) == 1
    run = rainbow["runs"][1]
    assert (run["config"]["prompt_length"], run["config"]["image_size"], run["training"]["seed"]) == (20, 16, 1)
    assert run["stages"][0]["recipe"]["learning_rate"] and results["environment"]["torch"]


def test_costs_are_file_sizes_and_ratios_and_not_percentages(folder, results, typed_results):
    run = results["methods"][1]["runs"][0]
    model = folder / run["folder"] / "model"
    shared = json.loads((model / "continual_config.json").read_text())["shared"]["path"]
    assert run["costs"]["bytes per task"] == approx(sum(path.stat().st_size for path in model.glob("tasks/*")) / 3)
    assert run["costs"]["shared bytes"] == (model / shared).stat().st_size
    assert [method["runs"][0]["stages"][0]["epochs"] for method in results["methods"]] == [2, 2, 1, 1]
    row = tables_of(typed_results.methods)["Costs"][1]
    assert row["learning (F)"] == f"{run['costs']['learning (F)']:.2f}"
    assert row["shared bytes"] == f"{run['costs']['shared bytes']:,}"
    record = typed_results.methods[1].runs[0]
    slow = Timing(seconds=9, plain_seconds=1)
    quick = Timing(seconds=3, plain_seconds=2)
    stages = [replace(record.stages[0], learning=one, prediction=one) for one in (slow, quick)]
    costs = costs_of(replace(record, stages=stages))
    assert (costs["learning (F)"], costs["prediction (F)"]) == (4, 1.5)


def test_a_stage_is_written_as_it_was_read(results):
    halfway, _, last = results["methods"][0]["runs"][0]["stages"]
    no_class_to_come = halfway | {"unknown_auroc": None}
    resumed = {name: value for name, value in last.items() if name != "learning"}
    of_another_method = {"own fact": [1, 2]} | last
    for values in (halfway, last, no_class_to_come, resumed, of_another_method):
        assert Stage(**values).model_dump(exclude_unset=True) == values


@pytest.mark.parametrize("kind", ["vit", "dinov2", "clip"])
def test_f_is_a_plain_forward_for_each_image_and_epoch(kind, monkeypatch):
    """On a clock that counts the images that enter either model."""
    base = tiny.make_base(kind)
    seen = []
    model = tiny.teach(
        tiny.first_task_model("rainbow", base, classifier="paper", image_size=12), tiny.TASKS[:1], epochs=1
    )
    for part in (getattr(base, "vision_model", base), model.method.backbone.image.family):
        part.embeddings.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(seen)))
    stopwatch = timing.Stopwatch(model, base)
    images = load_images(tiny.dataset(["ant"], 70))
    assert stopwatch.learning(images, 5, 3, torch.float32) == Timing(seconds=5, plain_seconds=3 * 70)
    assert stopwatch.prediction(images) == Timing(seconds=2 * 64, plain_seconds=64)  # a query, and a prompted pass


def test_transfer_between_data_sets(root, tmp_path, asked, no_pictures):
    method = 'method = "ranpac"\nprojection_size = 30'
    run = benchmark(root, tmp_path / "both", method, data=("zoo", "toys"))["methods"][0]["runs"][0]
    alone = benchmark(root, tmp_path / "alone", method)["methods"][0]["runs"][0]["measures"]["final accuracy"]
    model = load(tmp_path / "both", run)
    images, truth = asked
    measures = run["measures"]
    assert model.class_names == [f"{data}/{name}" for data in ("zoo", "toys") for name in NAMES]
    assert run["test_images"] == {"zoo": 33, "toys": 33}
    for data, transfer in {"zoo": "backward transfer", "toys": "forward transfer"}.items():
        ranks = model.predict(images, top_k=12)
        answers = [next(one["label"] for one in rank if one["label"].startswith(data)) for rank in ranks]
        accuracy = statistics.fmean(a == f"{data}/{b}" for a, b in zip(answers, truth, strict=True))
        assert measures[f"on {data}"] == approx(accuracy) and measures[transfer] == approx(accuracy - alone)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.texts = []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_the_report_stands_alone_and_names_stay_text(folder):
    page = Page(folder / "report.html")
    assert page.texts.count(MARKUP) == 4  # the title, the heading, and a row of each table
    assert not any(tag == "script" or "onerror" in attributes for tag, attributes in page.tags)
    links = [attributes[name] for _, attributes in page.tags for name in ("src", "href") if name in attributes]
    assert all(link.startswith("data:") for link in links)
    drawn = [base64.b64decode(attributes["src"].partition(",")[2]) for tag, attributes in page.tags if tag == "img"]
    names = ("accuracy", "matrix", "confusion", "gates", "diversity", "classifiers")
    assert drawn == [(folder / f"pictures/{name}.svg").read_bytes() for name in names]
    *with_rainbow, classifiers = (" ".join(ElementTree.fromstring(svg).itertext()).split() for svg in drawn)
    assert all(MARKUP in " ".join(words) for words in with_rainbow)
    assert {"vision", "text", "together"} <= set(classifiers)


def test_the_report_states_the_test_size(folder, results, typed_results, asked):
    assert results["methods"][0]["runs"][0]["test_images"] == {"zoo": len(asked[0])}
    assert "Data: zoo (33 test images)." in (folder / "report.html").read_text()
    rainbow = typed_results.methods[0]
    other_classes = replace(rainbow.runs[1], test_images={"zoo": 1200})
    assert data_label([replace(rainbow, runs=[rainbow.runs[0], other_classes])]) == (
        "zoo (33 to 1,200 test images, by seed)"
    )


def test_the_report_describes_only_what_it_draws(folder, typed_results, tmp_path):
    rainbow = typed_results.methods[0]
    one_run = report_files(replace(typed_results, methods=[replace(rainbow, runs=rainbow.runs[:1])]), tmp_path)
    several = tiny.files_in(folder)
    for words in ("A band", "dotted line", "±", "a dot is", "mean over seeds", "share of seeds"):
        assert words in several["report.html"].decode()
        assert words not in one_run["report.html"].decode()
    assert b"nuclear norm at the end" in several["pictures/diversity.svg"]
    assert b"nuclear norm at the end" not in one_run["pictures/diversity.svg"]  # where it would be a lone dot


def test_a_joint_row_on_a_base_of_its_own_is_still_a_line(typed_results):
    _, protps, joint, _ = typed_results.methods
    (run,) = joint.runs
    elsewhere = replace(joint, runs=[replace(run, base={"name": "other"})])
    figure = plots._accuracy([protps, elsewhere], dict.fromkeys(["protps", "joint"], plots._pen(0)))
    assert [line.get_xdata().tolist() for axes in figure.axes for line in axes.lines] == [[1, 2, 3]] * 2


def test_one_task_has_null_for_its_forgetting_and_no_pictures(root, tmp_path, capsys):
    arguments = command(root, tmp_path / "out", 'method = "simplecil"')
    recipe = tmp_path / "out.toml"
    recipe.write_text(recipe.read_text().replace("tasks = 3", "tasks = 1\nclasses = 2"))
    assert main(arguments) == 0
    (method,) = results_in(tmp_path / "out")["methods"]
    assert method["summary"]["forgetting"] is None
    assert method["runs"][0]["measures"]["forgetting"] is None
    assert "zoo (7 test images)" in capsys.readouterr().out
    page = Page(tmp_path / "out" / "report.html")
    assert "forgetting" not in page.texts
    assert "img" not in [tag for tag, _ in page.tags]


def test_a_finished_benchmark_learns_nothing_again(root, folder, results, tmp_path, monkeypatch, capsys, no_pictures):
    monkeypatch.delattr(ContinualTrainer, "train_task")
    again = ["benchmark", str(root / "out.toml"), "--output", str(shutil.copytree(folder, tmp_path / "out"))]
    assert main([*again, "--format", "json"]) == 0 and json.loads(capsys.readouterr().out) == results
    assert main([*again, "--format", "csv"]) == 0
    row = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))[1]
    for name in ("final accuracy", "bytes per task"):
        assert float(row[name]) == approx(results["methods"][1]["summary"][name]["mean"], abs=1e-5)


@pytest.mark.parametrize(("owner", "step", "calls"), [(Checkpoint, "save", 5), (ContinualModel, "save_pretrained", 1)])
def test_an_interrupted_run_resumes_to_the_same_result(owner, step, calls, root, tmp_path, monkeypatch, no_pictures):
    options = {"top": "batch_voting = true", "settings": "batch_size = 4\ncheckpoint_steps = 1"}
    original = getattr(owner, step)
    counter = count()

    def interrupt(*arguments):
        if next(counter) == calls:  # within the second task, or between its record and its model
            raise KeyboardInterrupt
        original(*arguments)

    monkeypatch.setattr(owner, step, interrupt)
    assert main(command(root, tmp_path / "resumed", RAINBOW, **options)) == 130
    resumed, whole = (benchmark(root, tmp_path / name, RAINBOW, **options) for name in ("resumed", "whole"))
    stages = [one["methods"][0]["runs"][0]["stages"] for one in (resumed, whole)]
    assert ["learning" in stage for stage in stages[0]] == [True, False, True]  # part of its time is lost
    for one in stages:
        del one[1]["losses"]  # which are of the steps since the checkpoint
    assert untimed(resumed) == untimed(whole, approx)  # its test images met in other batches, which round differently


def test_a_changed_recipe_finds_no_stale_run(root, tmp_path, no_pictures):
    runs = [benchmark(root, tmp_path / "out", f'method = "simplecil"\nimage_size = {size}') for size in (16, 8)]
    assert [one["methods"][0]["runs"][0]["config"]["image_size"] for one in runs] == [16, 8]


def test_the_python_call_takes_the_overrides_and_returns_what_it_writes(root, tmp_path, no_pictures):
    _, file, *_ = command(tmp_path / "nowhere", tmp_path / "out", 'method = "simplecil"')
    results = run_benchmark(file, tmp_path / "out", data=root, base=root / "clip", image_size=8, seeds=[3])
    (run,) = results.methods[0].runs
    assert (run.seed, run.config["image_size"], run.test_images) == (3, 8, {"zoo": 33})
    assert json.loads(json.dumps(results.to_dict())) == results_in(tmp_path / "out")
    assert "zoo (33 test images)" in (tmp_path / "out/report.html").read_text()


def test_pictures_keep_their_names_and_ignore_the_users_style(typed_results):
    methods = [replace(typed_results.methods[0], name="_private")]
    with matplotlib.rc_context({"text.usetex": True}):  # which would run names as LaTeX
        assert "_private" in plots.benchmark_pictures(methods)["diversity"].svg


def test_results_go_into_no_folder_of_other_things(root, tmp_path, capsys):
    tiny.write_folder(tmp_path / "photos", ["runs"], 1)
    assert main(command(root, tmp_path / "photos", RAINBOW)) == 1
    assert "holds something else" in capsys.readouterr().err


def test_a_picked_task_does_not_follow_the_true_one_where_classes_return(root, tmp_path, no_pictures):
    for split in ("train", "test"):
        header, *rows = (root / f"{split}.csv").read_text().splitlines()
        dated = [f"{root}/{row},{2024 + place % 2}" for place, row in enumerate(rows)]
        (tmp_path / f"{split}.csv").write_text("\n".join([f"{header},year", *dated]))
    arguments = command(root, tmp_path / "out", 'method = "simplecil"')
    recipe = tmp_path / "out.toml"
    recipe.write_text(recipe.read_text().replace("tasks = 3", "task_column = 'year'"))
    assert main([*arguments, "--data", str(tmp_path)]) == 0
    assert results_in(tmp_path / "out")["methods"][0]["runs"][0]["stages"][-1]["task_confusion"] == [[0, 17], [0, 16]]


def test_two_processes_agree_with_one(root, results, tmp_path):
    arguments = command(root, tmp_path / "out", RAINBOW, top="batch_voting = true", settings="batch_size = 2")
    two = json.loads(fork_ranks(1, "continual_prompts", *arguments, "--format", "json"))  # so it is printed once
    assert two == results_in(tmp_path / "out") and two["environment"]["processes"] == 2
    for own, alone in zip(two["methods"], results["methods"][::3], strict=True):
        assert own["runs"][0]["measures"] == approx(alone["runs"][0]["measures"], abs=0.01)
    assert two["methods"][0]["runs"][0]["stages"][0]["epochs"] == 2


OUTSIDE = """
from dataclasses import dataclass
import torch
from continual_prompts import MethodConfig, register_method
from continual_prompts.methods.base import Method

@dataclass(kw_only=True)
class StubbornConfig(MethodConfig):
    answer: int = 0

@register_method("stubborn", StubbornConfig)
class Stubborn(Method):
    def begin_task(self, task, data):
        return None

    def end_task(self, task, data, learner):
        return {}

    def classify(self, pixel_values):
        return {"logits": torch.eye(len(self.class_names))[[self.config.answer] * len(pixel_values)]}
"""


def test_a_recipe_imports_a_method_and_a_saved_model_does_not(root, tmp_path, monkeypatch, no_pictures):
    (tmp_path / "outside_method.py").write_text(OUTSIDE)
    monkeypatch.syspath_prepend(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(registry, "METHODS", dict(registry.METHODS))
        own = benchmark(root, tmp_path / "out", 'method = "stubborn"\nanswer = 1', top='imports = ["outside_method"]')
    del sys.modules["outside_method"]
    run = own["methods"][0]["runs"][0]
    assert run["measures"]["final accuracy"] == approx(4 / 33) and run["measures"]["per-class mean"] == approx(1 / 6)
    with pytest.raises(ValueError, match="no method 'stubborn'"):
        load(tmp_path / "out", run)


@torch.no_grad()
def stock_features(base_folder, paths):
    images = [Image.open(path).convert("RGB") for path in paths]
    inputs = tiny.make_processor().image_processor(images, return_tensors="pt")
    output = transformers.AutoModel.from_pretrained(base_folder)(**inputs)
    return output.last_hidden_state[:, 0].double().numpy()


@pytest.mark.parametrize("classes", [6, 2])
def test_the_scikit_learn_row_is_its_own_analysis_of_stock_features(classes, root, base_folders, tmp_path, no_pictures):
    base = base_folders["vit"]
    train_images, train_labels = read_split(root, "train", NAMES[:classes])
    test_images, truth = read_split(root, "test", NAMES[:classes])
    analysis = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto")
    analysis.fit(stock_features(base, train_images), train_labels)
    test_features = stock_features(base, test_images)

    arguments = command(root, tmp_path / "out", f"method = 'scikit-learn'\nbase = '{base}'")
    recipe = tmp_path / "out.toml"
    recipe.write_text(recipe.read_text().replace("tasks = 3", f"tasks = 2\nclasses = {classes}"))
    with own_registry():
        assert main(arguments) == 0
        (method,) = results_in(tmp_path / "out")["methods"]  # it is the baseline, so none is added
        (run,) = method["runs"]
        answers = [best["label"] for (best,) in load(tmp_path / "out", run).predict(test_images)]

    assert answers == analysis.predict(test_features).tolist()
    assert 0 < run["measures"]["final accuracy"] == approx(analysis.score(test_features, truth)) != 1
    assert method["joint"]
    assert [stage["name"] for stage in run["stages"]] == ["joint"]
    assert "scikit-learn" not in registry.METHODS
    assert SCIKIT_LEARN_MODULE not in sys.modules
