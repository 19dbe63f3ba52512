"""The example recipes, how recipes cut data into tasks, and mistakes in them."""

import json
import re
import tomllib
from pathlib import Path

import datasets
import pytest
import transformers

from continual_prompts.benchmark.config import BenchmarkConfig, DataConfig
from continual_prompts.benchmark.run import Run
from continual_prompts.benchmark.scenario import Scenario
from continual_prompts.benchmark.splits import load_splits
from continual_prompts.cli import main

from .. import tiny
from ..data.test_clips import write_clip
from .test_benchmark import own_registry

ROOT = Path(__file__).parents[2]
RECIPES = {path.stem: path for path in sorted(ROOT.glob("examples/recipes/*.toml"))}
NAMES = [name for names in tiny.TASKS for name in names]
PAPERS = {  # each recipe's data, and the layout that it describes
    **{
        f"{name}-{tasks}": [layout]
        for name, layout in {
            "cifar100": None,
            "imagenet-r": "train-test/train",
            "cub200": "train-test",
            "ucf101": "clips-test",
            "activitynet": "clips-val",
        }.items()
        for tasks in (10, 20)
    },
    "ablation": ["train-test/train"],
    "sensitivity": ["train-test/train"],
    "imagenet100": ["train-val"],
    "cifar100-protps": [None],
    "imagenet100-to-cifar100": ["train-val", "uoft-cs/cifar100"],
}


def read(text):
    return BenchmarkConfig.from_dict(tomllib.loads(text))


@pytest.fixture(scope="module")
def root(tmp_path_factory, base_folders):
    root = tmp_path_factory.mktemp("data")
    for split in ("test", "val"):
        for seed, part in enumerate(("train", split)):
            tiny.write_folder(root / f"train-{split}" / part, NAMES, count=4 - 2 * seed, seed=seed)
            for name in NAMES[:4]:
                write_clip(root / f"clips-{split}" / part / name / "clip.mp4", tiny.pictures(name, 4, seed))
    (root / "domains").mkdir()
    for seed, part in enumerate(("train", "test")):
        cameras = [tiny.dataset(NAMES[:4], 2, 2 * index + seed) for index in range(2)]
        table = datasets.concatenate_datasets(cameras).add_column("year", [2024] * 8 + [2023] * 8)
        table.to_parquet(root / "domains" / f"{part}.parquet")
    config = transformers.ViTConfig(**tiny.VISION | {"num_hidden_layers": 7}, intermediate_size=24)  # as ablations need
    transformers.ViTModel(config).save_pretrained(root / "vit")
    tiny.make_processor().image_processor.save_pretrained(root / "vit")
    (root / "clip").symlink_to(base_folders["clip"])
    return root


@pytest.fixture(autouse=True)
def inside(root, monkeypatch):
    monkeypatch.chdir(root)


@pytest.fixture(autouse=True)
def clean_registry():
    with own_registry():
        yield


def cifar_as_on_the_hub(name):
    assert name == "uoft-cs/cifar100"
    splits = {}
    for seed, split in enumerate(("train", "test")):
        table = tiny.dataset(NAMES, 2, seed).rename_columns({"image": "img", "label": "fine_label"})
        table = table.add_column("coarse_label", ["animal"] * len(table))
        splits[split] = table.class_encode_column("fine_label").class_encode_column("coarse_label")
    return datasets.DatasetDict(splits)


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_reads_and_has_a_baseline(name):
    assert any(row.is_baseline for row in read(RECIPES[name].read_text()).entries())


def test_the_docs_recipes_read():
    examples = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/benchmarks.md").read_text(), re.DOTALL)
    assert examples and all(read(example).entries() for example in examples)


@pytest.mark.parametrize("name", PAPERS)
def test_a_papers_recipe_runs_on_small_data_in_its_layout(name, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", cifar_as_on_the_hub)
    monkeypatch.setattr("continual_prompts.reports.plots.benchmark_pictures", lambda methods: {})
    recipe = read(text := RECIPES[name].read_text())
    assert {data.tasks for data in recipe.data} == {20 if name.endswith("-20") else 10}
    (tmp_path / "recipe.toml").write_text(re.sub(r"(?m)^tasks = \d+", "tasks = 2", text))
    flags = [f"--data={source}" for source in PAPERS[name] if source]
    flags += [f"--base={'clip' if 'clip' in recipe.settings['base'] else 'vit'}", "--epochs=1", "--seeds=0"]
    assert main(["benchmark", str(tmp_path / "recipe.toml"), f"--output={tmp_path / 'out'}", *flags]) == 0
    methods = json.loads((tmp_path / "out/results.json").read_text())["methods"]
    assert {method["classifier"] for method in methods} == {"paper"}
    assert {len(method["runs"][0]["stages"]) for method in methods} == {2 * len(recipe.data)}
    assert len({method["runs"][0]["folder"] for method in methods}) == len(methods)  # each row changes something


def scenario(seed=0, qualified=False, **settings):
    data = DataConfig(**{"name": "zoo", "source": "train-test", **settings})
    return Scenario.of(data, *load_splits(data), seed, qualified=qualified)


def classes(scenario):
    return [" ".join(task.class_names) for task in scenario.tasks.values()]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"tasks": 3}, ["ant bee cat", "dog eel", "fox gnu"]),
        ({"tasks": 3, "first_task_classes": 5}, ["ant bee cat dog eel", "fox", "gnu"]),
        ({"tasks": 2, "classes": 4}, ["ant bee", "cat dog"]),
        ({"tasks": 2, "class_order": ["gnu", "ant", "eel"]}, ["gnu ant", "eel"]),
        ({"tasks": 2, "class_order": [6, 0, 4]}, ["gnu ant", "eel"]),
    ],
)
def test_classes_are_cut_into_tasks(settings, expected):
    cut = scenario(**settings)
    assert classes(cut) == expected
    assert len(cut.test) == 2 * len(" ".join(expected).split())
    assert all(label in expected[task] for label, task in zip(cut.test.labels, cut.test_tasks, strict=True))


def test_a_seeded_order_follows_the_seed():
    first, again, other = (classes(scenario(seed, tasks=3, class_order="seeded")) for seed in (0, 0, 1))
    assert first == again != other and sorted(" ".join(other).split()) == NAMES


def test_a_test_share_is_the_same_for_every_seed_and_never_trained_on():
    one, other = (scenario(seed, source="train-test/train", tasks=1, test_share=0.25) for seed in (0, 1))
    assert one.test.labels == NAMES and one.test.digest == other.test.digest
    assert len(one.tasks["task-1"]) == 21 and not {*one.test.checksums} & {*one.tasks["task-1"].checksums}


def test_tasks_come_from_a_column():
    assert list(scenario(source="domains", task_column="year").tasks) == ["2023", "2024"]
    cut = scenario(source="domains", task_column="year", task_values=[2024, 2023], task_classes=[[0, 1], [1, 2]])
    assert classes(cut) == ["ant bee", "bee cat"] and [len(task) for task in cut.tasks.values()] == [4, 4]
    assert cut.test.labels == ["ant", "ant", "bee", "bee", "cat", "cat"] * 2
    assert cut.test_tasks.tolist() == [0, 0, 0, 0, -1, -1, -1, -1, 1, 1, 1, 1]


def test_two_data_sets_keep_their_classes_apart_and_joint_training_is_one_task():
    first, second = (scenario(name=name, qualified=True, tasks=1, classes=2) for name in ("zoo", "toys"))
    both = first.followed_by(second)
    assert classes(both) == ["zoo/ant zoo/bee", "toys/ant toys/bee"] and both.texts["toys/ant"] == "ant"
    assert both.test_tasks.tolist() == [0] * 4 + [1] * 4
    assert classes(both.as_one_task()) == ["zoo/ant zoo/bee toys/ant toys/bee"]
    assert len(both.as_one_task().tasks["joint"]) == 16


def test_a_test_class_without_training_images_is_named(tmp_path, caplog):
    tiny.write_folder(tmp_path / "train", ["ant", "bee"], 1)
    tiny.write_folder(tmp_path / "test", ["ant", "cat"], 1)
    load_splits(data := DataConfig(name="zoo", source=tmp_path, tasks=1))
    assert "'cat'" in caplog.text
    (tmp_path / "test/cat").rename(tmp_path / "test/Bee")
    with pytest.raises(ValueError, match="'bee' and 'Bee'"):
        load_splits(data)


def test_unreadable_images_can_be_skipped(tmp_path):
    for split in ("train", "test"):
        tiny.write_folder(tmp_path / split, ["ant", "bee"], 1)
        (tmp_path / split / "ant/broken.jpg").write_text("no image")
    splits = load_splits(DataConfig(name="zoo", source=tmp_path, tasks=1, skip_unreadable=True))
    assert [split.images.labels for split in splits] == [["ant", "bee"]] * 2


GOOD = """
[settings]
base = "vit"
[[data]]
name = "zoo"
source = "train-test"
tasks = 2
[[methods]]
method = "rainbow"
"""
BY_YEAR = '"domains"\ntask_column = "year"\ntask_values = '


def test_each_base_and_size_gets_a_baseline_and_rows_override_shared_settings():
    text = GOOD.replace("[[data]]", "epochs = 3\nseeds = [4, 5]\n[[data]]")
    rows = read(text + '[[methods]]\nmethod = "ranpac"\nlora_rank = 2\nimage_size = 8\nsteps = 7').entries()
    baseline = "No prompts (class means), vit"
    assert [row.name for row in rows] == ["rainbow", "ranpac", baseline, f"{baseline} at 8 px"]
    assert [row.seeds for row in rows] == [(4, 5), (4, 5), (4,), (4,)]
    assert [(row.training.epochs, row.training.steps) for row in rows[:2]] == [(3, None), (None, 7)]


def test_overrides_replace_the_settings_of_every_row():
    config = read(GOOD + "steps = 7\nseeds = [4]\nbase = 'clip'\nimage_size = 8")
    row = config.with_settings(base="other", epochs=2, seeds=[1, 2], image_size=None).entries()[0]
    assert (row.base, row.seeds, row.config.image_size) == ("other", (1, 2), 8)
    assert (row.training.epochs, row.training.steps) == (2, None)
    with pytest.raises(ValueError, match="1 data set"):
        config.with_data(["one", "two"], skip_unreadable=False)


def test_no_run_takes_up_the_figures_of_the_previous_release(root):
    """That learned with flips, and with other position embeddings."""
    entries = read(GOOD + "[[methods]]\nmethod = 'protps'\nclassifier = 'paper'").entries()
    folders = [Run(entry, 0, scenario(tasks=2), None, root).folder.name for entry in entries]
    assert len({*folders, "5b84a449c3e5cdd4", "a79ffc67f9190e0a", "f78522896eb7551c"}) == 6


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"zoo"', "zoo", "is not TOML"),
        ("[[data]]", "[data]", "double brackets"),
        ("[settings]", "epochs = 2\n[settings]", "epochs belongs under [settings]"),
        ('base = "vit"', "batch_voting = true", "belongs at the top"),
        ("tasks = 2", "tasks = 2\ntest_share = 0.5", "Take test_share out"),
        ("tasks = 2", "tasks = 2\nclass_texts = { bea = 'a bee' }", "Did you mean 'bee'?"),
        ("tasks = 2", "tasks = 4\n[[methods]]\nmethod = 'ranpac'\n[[methods]]\nmethod = 'l2p'", "one class"),
        ("[[methods]]", "[[method]]", "Did you mean 'methods'?"),
        ("[settings]", "seeds = [1, 1]\n[settings]", "without repeats"),
        ("[settings]", 'imports = ["./mine.py"]\n[settings]', "each item a module"),
        ("[settings]", 'imports = ["no_such_package"]\n[settings]', "no_such_package"),
        ('base = "vit"', "epoch = 2", "Did you mean 'epochs'?"),
        ('base = "vit"', "seed = 2", "Did you mean 'seeds'?"),
        ('base = "vit"', 'checkpoint_dir = "here"', "no setting 'checkpoint_dir'"),
        ('method = "rainbow"', 'name = "rainbow"', "needs a method"),
        ('"rainbow"', '"rainbo"', "Did you mean 'rainbow'?"),
        ('"rainbow"', '"rainbow"\nname = "a\\u0000"', "control character"),
        ('"rainbow"', '"rainbow"\n[[methods]]\nmethod = "rainbow"', "Two methods are called"),
        ('"rainbow"', '"rainbow"\n[[methods]]\nmethod = "l2p"\nepochs = 0', "[[methods]] table 2: epochs must be"),
        ('"rainbow"', '"rainbow"\n[[methods]]\nmethod = "protps"', "needs a CLIPModel"),
        ('"train-test"', '"./nowhere"', "no file or folder nowhere"),
        ('"train-test"', '""', "source must be a Hub name or a folder"),
        ('"train-test"', '"train-test/train"', "set test_share"),
        ("tasks = 2", "tasks = 2\ntest_share = 1", "above 0 and below 1"),
        ('"rainbow"', '"rainbow"\njoint = "no"', "joint must be true or false"),
        ('"train-test"\ntasks = 2', BY_YEAR + "[2024]\ntask_classes = [[0, 1, 2]]", "a pair [first, last]"),
        ("tasks = 2", "", "either tasks"),
        ("tasks = 2", "tasks = 0", "tasks must be a whole number"),
        ("tasks = 2", "tasks = 8", "too few"),
        ("tasks = 2", "tasks = 2\nfirst_task_classes = 7", "too few"),
        ("tasks = 2", 'tasks = 2\nclass_order = ["ant", "bea"]', "Did you mean 'bee'?"),
        ("tasks = 2", 'tasks = 2\nclass_order = ["ant", 0]', "twice"),
        ("tasks = 2", "tasks = 2\nclass_order = [1, 7]", "from 0 to 6"),
        ("tasks = 2", 'task_column = "year"', "has no column 'year'"),
        ('"train-test"\ntasks = 2', BY_YEAR + "[2025]", "no year value '2025'"),
        ('"train-test"\ntasks = 2', BY_YEAR + "[2024]\ntask_classes = [[0, 4]]", "from 0 to 3"),
    ],
)
def test_a_bad_recipe_gets_one_line_before_anything_is_learned(old, new, message, tmp_path, capsys):
    (tmp_path / "bad.toml").write_text(GOOD.replace(old, new))
    assert main(["benchmark", str(tmp_path / "bad.toml"), "--output", str(tmp_path / "out")]) == 1
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
    assert message in line and not (tmp_path / "out/runs").exists()
