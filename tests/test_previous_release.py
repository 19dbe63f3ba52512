"""A program that follows the previous release's docs. It passes there too, and uses no name that they do not show.

Later releases may add arguments, fields, keys and columns after these. None of these may go or move.
"""

import csv
import inspect
import io
import json
import shlex
import shutil
from dataclasses import asdict, dataclass, replace
from operator import attrgetter
from pathlib import Path

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from transformers import AutoModel

import continual_prompts as library
from continual_prompts.cli import main
from continual_prompts.methods import registry

from . import tiny
from .loopback_hub import TOKEN

ARGUMENTS = {  # those after a * were only ever given by name
    "get_continual_model": "model config processor",
    "load_images": "data * split image_column label_column skip_unreadable",
    "export_onnx": "model path",
    "register_method": "name config_class",
    "AutoContinualModel.from_pretrained": "path_or_repo * revision token",
    "ContinualModel.from_pretrained": "base path_or_repo * revision token",
    "ContinualModel.preprocess": "self images",
    "ContinualModel.forward": "self pixel_values labels",
    "ContinualModel.predict": "self images top_k threshold batch_size",
    "ContinualModel.begin_task": "self data name",
    "ContinualModel.set_progress": "self share",
    "ContinualModel.end_task": "self data",
    "ContinualModel.rename_class": "self name new_name",
    "ContinualModel.retire_class": "self name",
    "ContinualModel.save_pretrained": "self save_directory",
    "ContinualModel.push_to_hub": "self repo_id * private token commit_message",
    "ContinualTrainer": "model config accelerator",
    "ContinualTrainer.train_task": "self data name",
    "ContinualTrainer.evaluate": "self data classes",
    "Prefix": "key value log_gate",
    "PromptTokens": "rows",
}
EVERY_METHOD = {
    "image_size": 16,
    "center_crop": False,
    "lora_rank": 0,
    "classifier": "statistics",
    "priors": "empirical",
    "projection_size": 32,
    "second_pass_threshold": 0.5,
}
SETTINGS = {
    "MethodConfig": EVERY_METHOD,
    "RainbowPromptConfig": {
        **EVERY_METHOD,
        "prompt_length": 4,
        "projection_dim": 8,
        "alignment_dim": 8,
        "task_conditioning": "literal",
        "task_level": False,
        "feature_level": False,
        "alignment": False,
        "layers": (0, 1),
        "soft_gate_share": 0.5,
        "gate_rate": 2.0,
        "gate_temperature": 1.0,
        "sparsity_weight": 0.1,
        "matching_weight": 0.1,
        "warm_start": False,
        "sampled_tasks": 3,
        "patch_dropout": 0.25,
    },
    "ProTPSConfig": {
        **EVERY_METHOD,
        "class_texts": {"n01": "tench"},
        "prompt_length": 4,
        "sampled_names": 3,
        "contrastive_weight": 0.5,
        "prototype_rate": 0.1,
        "text_candidates": 2,
        "text_weight": 0.5,
    },
    "AttriCLIPConfig": {
        "pool_size": 4,
        "prompt_length": 2,
        "selected": 2,
        "matching_weight": 0.5,
        "diversity_weight": 0.5,
    },
    "CodaPromptConfig": {"components": 2, "prefix_length": 2, "layers": (0,), "orthogonality_weight": 0.1},
    "ConvPromptConfig": {
        "prefix_length": 2,
        "kernel_size": 3,
        "layers": (0,),
        "generators": 2,
        "similarity": 0.1,
        "drift_weight": 0.1,
    },
    "CoOpConfig": {"prompt_length": 4, "class_specific": True},
    "CPromptConfig": {"prompt_length": 2, "layers": (0,), "temperature": 1.1},
    "DualPromptConfig": {"prefix_length": 2, "layers": (0, 1), "general_layers": 1, "matching_weight": 0.5},
    "DualPromptPGPConfig": {"general_layers": 1, "protected_share": 0.7, "recorded_images": 10},
    "HiDePromptConfig": {
        "prefix_length": 2,
        "layers": (0,),
        "momentum": 0.1,
        "repulsion_weight": 0.2,
        "temperature": 0.5,
        "centroids": 2,
        "recalibration_epochs": 1,
    },
    "L2PConfig": {"pool_size": 4, "prompt_length": 2, "selected": 2, "matching_weight": 0.5},
    "RanPACConfig": {"lora_rank": 8, "projection_size": 100},
    "SimpleCILConfig": EVERY_METHOD,
    "ZeroShotCLIPConfig": {"templates": ("a {}.", "the {}.")},
    "Recipe": {
        "epochs": 1,
        "min_steps": 2,
        "max_steps": 3,
        "batch_size": 4,
        "optimizer": "sgd",
        "learning_rate": 0.1,
        "rate_batch_size": 256,
        "weight_decay": 0.1,
        "max_grad_norm": None,
        "augmentation": "crop",
    },
    "TrainingConfig": {
        "steps": 5,
        "batch_size": 4,
        "learning_rate": 0.1,
        "lora_learning_rate": 0.01,
        "augmentation": "none",
        "seed": 1,
        "precision": "bf16",
        "gradient_accumulation_steps": 2,
        "gradient_checkpointing": True,
        "compile": True,
        "max_grad_norm": 2.0,
        "checkpoint_dir": "checkpoints",
        "checkpoint_steps": 10,
    },
}
TASK_REPORT = "name new_classes returning_classes images steps seconds losses"
EVALUATION_REPORT = "accuracy images per_class per_task per_classifier images_per_class unknown_classes"
SPRING, AUTUMN = tiny.TASKS[:2]


@pytest.fixture(scope="module")
def root(tmp_path_factory, base_folders):
    root = tmp_path_factory.mktemp("release")
    tiny.write_folder(root / "spring", SPRING)
    tiny.write_folder(root / "autumn", AUTUMN)
    tiny.write_folder(root / "zoo" / "train", SPRING + AUTUMN[:1], 4)
    tiny.write_folder(root / "zoo" / "test", SPRING + AUTUMN[:1], 2, seed=1)
    tiny.pictures("bee", 1, seed=2)[0].save(root / "bee.png")
    rows = [f"spring/{name}/{number}.png,{name}" for name in SPRING for number in range(6)]
    (root / "list.csv").write_text("\n".join(["shot,kind", *rows]))
    (root / "settings.toml").write_text("batch_size = 8\naugmentation = 'none'\nprecision = 'fp32'")
    shutil.copytree(base_folders["vit"], root / "vit")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        assert main(shlex.split("learn taught spring --base vit --epochs 2 --config settings.toml")) == 0
    return root


@pytest.fixture(autouse=True)
def inside(root, monkeypatch):
    monkeypatch.chdir(root)


@pytest.fixture
def folder(tmp_path):
    """A model that has learned the spring, for one test to change."""
    return shutil.copytree("taught", tmp_path / "model")


@pytest.fixture
def run(capsys):
    def run(line):
        """The command's JSON, or the header of its CSV."""
        capsys.readouterr()
        assert main(shlex.split(line)) == 0
        output = capsys.readouterr().out
        return json.loads(output) if "--format json" in line else next(csv.reader(io.StringIO(output)))

    return run


def assert_has(document, keys):
    assert set(keys.split()) - set(document) == set()


def assert_starts_with(header, columns):
    assert header[: len(columns)] == columns


def quick_trainer(model):
    return library.ContinualTrainer(model, library.TrainingConfig(epochs=2, precision="fp32"), Accelerator())


@pytest.mark.parametrize("name", ARGUMENTS)
def test_arguments_keep_their_names_and_places(name):
    by_place, _, by_name = (part.split() for part in ARGUMENTS[name].partition("*"))
    signature = inspect.signature(attrgetter(name)(library))
    assert signature.bind(*by_place).arguments == {argument: argument for argument in by_place}
    signature.bind(**dict.fromkeys(by_place + by_name))


@pytest.mark.parametrize("name", SETTINGS)
def test_configs_are_dataclasses_that_take_their_settings(name):
    config = getattr(library, name)(**SETTINGS[name])
    assert asdict(replace(config)).items() >= SETTINGS[name].items()


def test_learning_evaluating_and_predicting():
    model = library.get_continual_model(AutoModel.from_pretrained("vit"), library.RainbowPromptConfig())
    trainer = quick_trainer(model)
    trainer.train_task(library.load_images("list.csv", image_column="shot", label_column="kind"), name="spring")
    report = trainer.train_task(tiny.dataset(["cat", "fox"], seed=3))
    assert_has(asdict(report), TASK_REPORT)
    assert (report.name, report.images) == ("task-2", 12)
    assert (report.new_classes, report.returning_classes) == (["fox"], ["cat"])
    assert (model.class_names, model.task_names) == ([*SPRING, "fox"], ["spring", "task-2"])

    evaluation = trainer.evaluate("zoo/test")
    assert_has(asdict(evaluation), EVALUATION_REPORT)
    assert (evaluation.accuracy, evaluation.images, evaluation.unknown_classes) == (1, 6, ["dog"])
    assert evaluation.per_class == dict.fromkeys(SPRING, 1)
    assert evaluation.per_task == {"spring": 1, "task-2": 1}
    assert trainer.evaluate("zoo/test", classes=["ant", "bee"]).images_per_class == {"ant": 2, "bee": 2}

    ((best, second),) = model.predict(["bee.png"], top_k=2)
    scores = model(model.preprocess(["bee.png"]).to(model.device)).logits.softmax(dim=1)
    assert best["label"] == "bee"
    assert best["score"] == pytest.approx(scores.max().item(), abs=1e-5)
    between = (best["score"] + second["score"]) / 2
    assert [one["label"] for one in model.predict(["bee.png"], 2, between)[0]] == ["bee", None]
    model.config.second_pass_threshold = 0.0


def test_looking_after_saving_and_pushing(folder):
    model = library.ContinualModel.from_pretrained(AutoModel.from_pretrained("vit"), folder)
    quick_trainer(model).train_task("autumn")
    model.rename_class("ant", "wood ant")
    model.rename_class("bee", "wood ant")
    model.retire_class("cat")
    model.undo_task()
    model.save_pretrained(folder)
    assert model.push_to_hub("me/released", private=True, token=TOKEN, commit_message="Spring").startswith("http")
    for source, options in [(folder, {}), ("me/released", {"revision": "main", "token": TOKEN})]:
        loaded = library.AutoContinualModel.from_pretrained(source, **options)
        assert (loaded.class_names, loaded.task_names) == (["wood ant"], ["task-1"])


def test_ones_own_loop(capsys):
    config = library.RainbowPromptConfig(classifier="paper")
    model = library.get_continual_model(AutoModel.from_pretrained("vit"), config)
    data = tiny.dataset(SPRING)
    model.begin_task(data, "dropped")
    model.cancel_task()
    model.begin_task(data, name="kept")
    model.print_trainable_parameters()
    optimizer = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad])
    labels = torch.tensor([model.class_names.index(label) for label in data["label"]])
    model.set_progress(0.5)
    output = model(model.preprocess(data[:]["image"]), labels)
    output.loss.backward()
    optimizer.step()
    model.end_task(data)
    assert output.logits.shape == (18, 3)
    assert "classification" in output.losses
    assert model.task_names == ["kept"]
    assert "trainable params" in capsys.readouterr().out


def test_a_method_that_reads_text(base_folders):
    config = library.ProTPSConfig(classifier="paper")
    model = library.get_continual_model(AutoModel.from_pretrained(base_folders["clip"]), config)
    model.config.class_texts["ant"] = "wood ant"
    trainer = quick_trainer(model)
    trainer.train_task("spring")
    assert set(trainer.evaluate("spring").per_classifier) == {"vision", "text"}


@dataclass(kw_only=True)
class FirstPromptConfig(library.MethodConfig):
    rows: int = 8


def encode(backbone, pixel_values, rows):
    prompts = {0: library.Prefix(key=rows[:1], value=rows[1:]), 1: library.PromptTokens(0.1 * rows[:1, :1])}
    return backbone.image(pixel_values, prompts)


class FirstPromptLearner(library.Learner):
    def __init__(self, rows, width, classes):
        super().__init__()
        self.rows = torch.nn.Parameter(0.02 * torch.randn(2, rows, width))
        self.head = torch.nn.Linear(width, classes)

    def forward(self, backbone, batch):
        logits = self.head(encode(backbone, batch.pixel_values, self.rows))
        if batch.labels is None:
            return logits, {}
        assert batch.draws.shape == batch.labels.shape
        return logits, {"classification": F.cross_entropy(logits, batch.labels)}

    def schedule(self, share):
        return 1 - share


class FirstPrompt(library.Method):
    """It uses every part of the interface that the release's docs describe."""

    prompts_images = True
    recipe = library.Recipe(epochs=2, min_steps=2, learning_rate=0.01)

    def begin_task(self, task, data):
        assert data.queries.shape == (len(data.labels), self.backbone.image.width)
        assert self.backbone.image.depth == 3
        if task.index == 0:
            return FirstPromptLearner(self.config.rows, self.backbone.image.width, len(task.class_names))

    def end_task(self, task, data, learner):
        if learner is not None:
            self.share({"rows": learner.tensors()["rows"].clone()})
        self.memory["tasks"] = self.memory.get("tasks", 0) + torch.ones(1)
        assert self.memory["tasks"] == task.index + 1
        features = data.encode(self.unit_features)
        return {"means": torch.stack([features[data.labels == one].mean(dim=0) for one in task.class_ids])}

    def classify(self, pixel_values):
        cosines = self.unit_features(pixel_values) @ F.normalize(self.stacked("means")).T
        return {"logits": 16 * self.best_by_class(cosines)}

    def encode(self, pixel_values, tasks):
        return self.backbone.image(pixel_values) if tasks is None else self.unit_features(pixel_values)

    def regroup(self, destinations):
        assert destinations.tolist() in ([-1, 0, 1, 2, 3], [-1, 0, 1])  # also for the state that undoing restores

    def unit_features(self, pixel_values):
        return F.normalize(encode(self.backbone, pixel_values, self.shared["rows"]))


@pytest.mark.parametrize("classifier", ["paper", "statistics"])
def test_a_method_of_ones_own(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "METHODS", dict(registry.METHODS))  # other tests go through every registered method
    library.register_method("first-prompt", FirstPromptConfig)(FirstPrompt)
    config = FirstPromptConfig(rows=2, classifier=classifier)
    model = library.get_continual_model(AutoModel.from_pretrained("vit"), config)
    for task in ("spring", "autumn"):
        library.ContinualTrainer(model).train_task(task)
        model.save_pretrained(tmp_path)
        model = library.AutoContinualModel.from_pretrained(tmp_path)
    model.retire_class("ant")
    assert model.config.rows == 2
    assert model.predict(["bee.png"])[0][0]["label"] == "bee"


def test_no_features_are_kept_of_a_method_that_may_change_them(monkeypatch):
    monkeypatch.setattr(registry, "METHODS", dict(registry.METHODS))
    library.register_method("first-prompt", FirstPromptConfig)(FirstPrompt)
    monkeypatch.setattr(FirstPrompt, "classify", lambda self, pixels: {"logits": self.encode(pixels, None)[:, :3]})
    model = library.get_continual_model(AutoModel.from_pretrained("vit"), FirstPromptConfig(classifier="paper"))
    trainer = library.ContinualTrainer(model)
    trainer.train_task("spring")
    for class_id, name in enumerate(model.class_names):
        features = F.one_hot(torch.tensor(class_id), 3).float()
        monkeypatch.setattr(FirstPrompt, "encode", lambda self, pixels, tasks, row=features: row.repeat(len(pixels), 1))
        assert trainer.evaluate("spring").per_class[name] == 1


def test_the_learn_command(folder, run, tmp_path):
    flags = "--name autumn --epochs 1 --seed 1 --config settings.toml --validation zoo/test --skip-unreadable"
    report = run(f"learn {folder} autumn {flags} --format json")
    assert_has(report, TASK_REPORT)
    assert list(report["validation"]["before"]) == SPRING
    assert list(report["validation"]["after"]) == [*SPRING, "dog"]

    flags = "--base vit --method simplecil --image-size 12 --image-column shot --label-column kind"
    assert_starts_with(run(f"learn {tmp_path / 'new'} list.csv {flags} --format csv"), ["class", "status"])
    header = run(f"learn {tmp_path / 'new'} autumn --validation zoo/test --format csv")
    assert_starts_with(header, ["class", "status", "before", "after"])


def test_the_commands_that_read_a_model(run, tmp_path):
    (result,) = run("predict taught bee.png --top-k 2 --threshold 0.01 --batch-size 4 --format json")
    assert (result["file"], result["predictions"][0]["label"]) == ("bee.png", "bee")
    assert_has(result["predictions"][1], "label score")
    assert_starts_with(run("predict taught bee.png zoo/test --format csv"), ["file", "label", "score"])

    assert_has(run("evaluate taught zoo/test --format json"), EVALUATION_REPORT)
    header = run("evaluate taught list.csv --image-column shot --label-column kind --skip-unreadable --format csv")
    assert_starts_with(header, ["scope", "name", "accuracy"])

    info = run("info taught --format json")
    assert info["class_names"] == SPRING
    assert_has(info["tasks"][0], "name classes date")
    assert_starts_with(run("info taught --format csv"), ["task", "images", "bytes", "classes"])

    picture = tmp_path / "ant.png"
    assert_has(run(f"explain taught bee.png --label ant --output {picture} --format json"), "file label score picture")
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_the_commands_that_change_a_model(folder, run, monkeypatch):
    run(f"learn {folder} autumn --epochs 1 --format json")
    assert run(f"undo {folder} --format json")["task_names"] == ["task-1"]
    assert run(f"rename {folder} ant emmet --format json")["class_names"] == ["emmet", "bee", "cat"]
    assert run(f"rename {folder} bee emmet --format json")["class_names"] == ["emmet", "cat"]
    assert_starts_with(run(f"retire {folder} cat --format csv"), ["class"])
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert run(f"push {folder} me/released-by-command --private --format json")["commit"].startswith("http")


def test_the_export_command(run, tmp_path):
    shallow = AutoModel.from_pretrained("vit", num_hidden_layers=1)  # exporting takes seconds for each layer
    shallow.save_pretrained(shutil.copytree("vit", "shallow"))
    run(f"learn {tmp_path / 'means'} spring --base shallow --method simplecil --format json")
    result = run(f"export {tmp_path / 'means'} {tmp_path / 'means.onnx'} --no-preprocess --format json")
    assert_has(result, "file bytes largest_difference")
    session = onnxruntime.InferenceSession(result["file"])
    metadata = session.get_modelmeta().custom_metadata_map
    pixel_values = library.AutoContinualModel.from_pretrained(tmp_path / "means").preprocess(["bee.png"])
    (logits,) = session.run(["logits"], {"pixel_values": pixel_values.cpu().numpy()})
    assert json.loads(metadata["class_names"])[logits.argmax()] == "bee"
    assert_has(json.loads(metadata["preprocessing"]), "size resize keep_aspect resample mean std")


def test_the_benchmark_command(run, tmp_path):
    Path("recipe.toml").write_text(
        "title = 'Zoo'\n[[data]]\nname = 'zoo'\nsource = 'elsewhere'\ntasks = 2\n[[methods]]\nmethod = 'simplecil'"
    )
    flags = f"--output {tmp_path} --data zoo --base vit --image-size 12 --epochs 1 --seeds 3 --skip-unreadable"
    results = run(f"benchmark recipe.toml {flags} --format json")
    assert results == json.loads((tmp_path / "results.json").read_text())
    assert (tmp_path / "report.html").exists() and (tmp_path / "pictures" / "accuracy.svg").exists()
    assert_has(results, "recipe environment methods")
    (method,) = results["methods"]
    (seed,) = method["runs"]
    assert "final accuracy" in method["summary"]
    assert_has(seed, "test_images measures costs stages")

    measures = ["final accuracy", "per-class mean", "mean accuracy", "forgetting", "right task", "unknown AUROC"]
    measures += ["calibration error"]
    costs = ["epochs", "learning (F)", "prediction (F)", "bytes per task", "shared bytes"]
    assert set(seed["measures"]) >= set(measures)
    assert set(seed["costs"]) >= set(costs)
    header = run(f"benchmark recipe.toml {flags} --format csv")
    assert set(header) >= {"method", *measures, *costs}


def test_the_exit_statuses(capsys):
    assert main(["predict", "taught", "missing.png"]) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("error: ")
    for line, status in [("predict taught bee.png --wrong", 2), ("demo --help", 0), ("--version", 0)]:
        with pytest.raises(SystemExit, match=str(status)):
            main(line.split())
