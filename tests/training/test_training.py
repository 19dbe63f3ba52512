import json
import random
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from accelerate import Accelerator, AutocastKwargs
from datasets import concatenate_datasets
from PIL import Image
from torch.testing import assert_close

from continual_prompts import ContinualTrainer, MethodConfig, RainbowPromptConfig, TrainingConfig
from continual_prompts.methods.registry import METHODS
from continual_prompts.training.config import training_dtype
from continual_prompts.training.loop import TrainingLoop

from .. import tiny
from ..tiny import TASKS, dataset, probe, teach, trainer_for


def first_gradient(method, monkeypatch, **settings):
    """Of all parameters, as the optimiser receives it at the first step."""
    gradients, step = [], torch.optim.Adam.step

    def record(optimizer):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in parameters]).cpu())
        step(optimizer)

    with monkeypatch.context() as patch:
        patch.setattr(torch.optim.Adam, "step", record)
        teach(tiny.first_task_model(method, lora_rank=2), TASKS[:1], max_grad_norm=1e9, **settings)
    return gradients[0]


@pytest.mark.parametrize("method", ["rainbow", "protps"])
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"batch_size": 2, "gradient_accumulation_steps": 4}, 1e-4),  # steps of 6 images, so the parts are unequal
        ({"gradient_checkpointing": True}, 1e-5),
        ({"precision": "bf16"}, 0.15),
    ],
    ids=["accumulation", "checkpointing", "bf16"],
)
def test_memory_savers_give_the_right_gradients(method, settings, tolerance, monkeypatch):
    expected, gradient = first_gradient(method, monkeypatch), first_gradient(method, monkeypatch, **settings)
    assert (gradient - expected).norm() < tolerance * expected.norm()


def test_float16_gradients_are_scaled_and_unscaled(monkeypatch):
    expected, gradient = (
        first_gradient("rainbow", monkeypatch),
        first_gradient("rainbow", monkeypatch, precision="fp16"),
    )
    assert 0 < (gradient - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("method", ["coop", "attriclip", "protps"])
def test_float16_loses_no_step_to_an_overflow(method, monkeypatch):
    base = tiny.make_base("clip")
    base.logit_scale.data.fill_(np.log(100))
    scales, backward = [], TrainingLoop._backward

    def record(loop, *arguments):
        scales.append(loop.scaler.get_scale())
        return backward(loop, *arguments)

    def learned(precision, steps=2):
        model = tiny.first_task_model(method, base, classifier="paper")
        return teach(model, TASKS[:1], epochs=None, steps=steps, precision=precision).state.task_tensors[0]

    def distance(first, second):
        return sum((first[name] - second[name]).float().norm() for name in first)

    expected, a_step_less = learned("fp32"), learned("fp32", steps=1)
    monkeypatch.setattr(TrainingLoop, "_backward", record)
    assert distance(learned("fp16"), expected) < distance(a_step_less, expected) / 3
    assert scales[1] < scales[0]  # so the very first step did overflow


def test_the_callers_accelerator_keeps_nothing_of_a_task(tmp_path):
    accelerator = Accelerator()
    accelerator.prepare(torch.nn.Linear(1, 1))
    ContinualTrainer(tiny.first_task_model(), TrainingConfig(steps=1), accelerator).train_task(dataset(TASKS[0]))
    accelerator.save_state(tmp_path)
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]


@pytest.mark.parametrize(("supported", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_precision_follows_the_hardware_unless_told(supported, dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: supported)
    cpu = torch.device("cpu")
    assert training_dtype("auto", "no", cpu) == dtype
    assert training_dtype("auto", "fp16", cpu) == torch.float16
    assert training_dtype("fp32", "bf16", cpu) == torch.float32


def test_the_length_of_training():
    recipe = tiny.first_task_model().method.recipe
    counts = [TrainingConfig().step_count(recipe, images, 16) for images in (10, 160, 400, 1600, 10**6)]
    assert counts == [
        recipe.min_steps,
        2 * 10 * recipe.epochs,
        recipe.wanted_steps,
        100 * recipe.epochs,
        recipe.max_steps,
    ]
    assert trainer_for(tiny.first_task_model(), epochs=3).train_task(dataset(TASKS[0])).steps == 3 * 3
    assert trainer_for(tiny.first_task_model(), epochs=None, steps=5).train_task(dataset(TASKS[0])).steps == 5


def test_the_seed_alone_decides_the_result():
    results = []
    for outer_seed, seed in [(1, 0), (2, 0), (1, 1)]:
        state = torch.manual_seed(outer_seed).get_state()
        results.append(probe(teach(tiny.first_task_model(), seed=seed, augmentation="crop")))
        assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_loss_that_is_not_finite_raises_and_changes_nothing(precision):
    model = teach(tiny.first_task_model(), TASKS[:1])
    before = model.bundle()
    with pytest.raises(FloatingPointError, match="task-2 is not finite"):
        teach(model, TASKS[1:], learning_rate=1e30, precision=precision)
    assert model.bundle() == before


def stop_at(step, monkeypatch):
    """Interrupt training before `step`, and return a list that collects the steps that run."""
    steps, take_step = [], TrainingLoop._step

    def step_or_stop(loop, objective, number, parts):
        if number == step and step not in steps:
            steps[:] = [step]
            raise KeyboardInterrupt
        steps.append(number)
        take_step(loop, objective, number, parts)

    monkeypatch.setattr(TrainingLoop, "_step", step_or_stop)
    return steps


TRAINS_NOTHING = ("simplecil", "simplecil-statistics", "simplecil-gaussian", "ranpac", "zero-shot")
RESUMED = [  # RainbowPrompt's gates are soft at step 3, and hard at step 9
    *((variant, 9, "fp32") for variant in tiny.variants() if variant not in TRAINS_NOTHING),
    *product(["rainbow", "rainbow-paper"], [3], ["fp32", "fp16"]),
    *product(["rainbow", "protps", "ranpac-lora"], [9], ["fp16"]),
]


@pytest.mark.parametrize(("variant", "step", "precision"), RESUMED)
def test_a_resumed_task_ends_like_an_uninterrupted_one(variant, step, precision, tmp_path, monkeypatch):
    method, settings = tiny.variants()[variant]
    training = {"epochs": 4, "precision": precision, "checkpoint_steps": 2}
    expected = teach(tiny.make_model(method, **settings), TASKS[:1], **training)
    steps = stop_at(step, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        teach(tiny.make_model(method, **settings), TASKS[:1], checkpoint_dir=tmp_path, **training)
    resumed = teach(tiny.make_model(method, **settings), TASKS[:1], checkpoint_dir=tmp_path, **training)
    assert steps[1:] == list(range(step - 1, expected.state.steps_taken))
    assert resumed.bundle() == expected.bundle()
    assert [path.suffix for path in tmp_path.iterdir()] == [".safetensors"]


@pytest.mark.parametrize("change", ["images", "seed", "damage"])
def test_a_checkpoint_that_is_not_the_runs_own_is_not_used(change, tmp_path, monkeypatch):
    teach(tiny.first_task_model(), TASKS[:1], checkpoint_dir=tmp_path)
    if change == "damage":
        (path,) = tmp_path.iterdir()
        path.write_bytes(path.read_bytes()[:-2000] + bytes(2000))
    steps = stop_at(None, monkeypatch)
    trainer = trainer_for(tiny.first_task_model(), checkpoint_dir=tmp_path, seed=int(change == "seed"))
    trainer.train_task(dataset(TASKS[0], seed=int(change == "images")))
    assert steps == list(range(6))


def test_task_names():
    model = teach(tiny.make_model("simplecil"), TASKS[:1])
    trainer_for(model).train_task(dataset(TASKS[1]), name="task-3")
    with pytest.raises(ValueError, match="called 'task-3' already"):
        trainer_for(model).train_task(dataset(TASKS[2]), name="task-3")
    assert teach(model, TASKS[2:]).task_names == ["task-1", "task-3", "task-4"]


def test_evaluation_counts_each_image_once():
    trainer = trainer_for(teach(tiny.make_model("simplecil")))
    mislabelled = dataset(["ant"], 2).remove_columns("label").add_column("label", ["dog"] * 2)
    data = concatenate_datasets([dataset(["ant"], 5), dataset(["dog"], 1), mislabelled, dataset(["eel", "yak"], 3)])
    report = trainer.evaluate(data)
    assert (report.accuracy, report.images, report.unknown_classes) == (9 / 11, 11, ["yak"])
    assert report.per_class == {"ant": 1, "dog": 1 / 3, "eel": 1}
    assert report.per_task == {"task-1": 1, "task-2": 4 / 6}
    assert trainer.evaluate(data, classes=["dog"]).per_class == {"dog": 1}
    with pytest.raises(ValueError, match="no class 'yak'"):
        trainer.evaluate(data, classes=["yak"])


def test_evaluating_again_reuses_features():
    trainer, data = trainer_for(teach(tiny.first_task_model())), dataset(TASKS[0], seed=1)
    with torch.inference_mode():
        trainer.evaluate(data.select([0]))
    report = trainer.evaluate(data)
    trainer.model.method.encode = lambda *_: pytest.fail("an image was encoded")
    assert trainer.evaluate(data) == report


def test_calls_out_of_order_say_what_to_do(tmp_path, capsys):
    model, data = tiny.first_task_model(), dataset(TASKS[0])
    with pytest.raises(ValueError, match="knows no classes"):
        model.predict(tiny.pictures("ant"))
    with pytest.raises(RuntimeError, match="begin_task first"):
        model.end_task(data)
    model.begin_task(data)
    model.print_trainable_parameters()
    assert (
        f"trainable params: {sum(p.numel() for p in model.active_task.trainable.parameters()):,} "
        in capsys.readouterr().out
    )
    for call in (lambda: model.save_pretrained(tmp_path), lambda: model.begin_task(data), lambda: teach(model)):
        with pytest.raises(RuntimeError, match="'task-1' is open"):
            call()
    with pytest.raises(ValueError, match="belong to the open task"):
        model(model.preprocess(tiny.pictures("ant", 1)), torch.tensor([3]))
    with pytest.raises(ValueError, match="same classes"):
        model.end_task(dataset(TASKS[1]))
    model.end_task(data)
    assert model.predict([]) == []
    with pytest.raises(TypeError, match="list of images"):
        model.predict("heron.jpg")


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        (TrainingConfig, {"epochs": 0}, "epochs must be a whole number of at least 1"),
        (TrainingConfig, {"epochs": True}, "epochs must be"),
        (TrainingConfig, {"epochs": 2, "steps": 2}, "not both"),
        (TrainingConfig, {"learning_rate": float("nan")}, "learning_rate must be a number above 0"),
        (TrainingConfig, {"precision": "half"}, "'bf16' or 'fp16'"),
        (RainbowPromptConfig, {"prompt_length": 5}, "must be even"),
        (RainbowPromptConfig, {"layers": [-1]}, "layers must be a list"),
        (RainbowPromptConfig, {"alignment": "no"}, "true or false"),
    ],
)
def test_bad_settings_are_refused_by_name(config, settings, message):
    with pytest.raises(ValueError, match=message):
        config(**settings)


@dataclass(kw_only=True)
class OutsideConfig(MethodConfig):
    sizes: list[int] = field(default_factory=list)
    pair: tuple[int, str] = (0, "")


def test_an_extensions_config_may_have_any_annotation():
    assert OutsideConfig(sizes=(1, np.int64(2)), pair=[1, Path("a")]) == OutsideConfig(sizes=[1, 2], pair=(1, "a"))
    for sizes in (["1"], [True], [1.5], "12"):
        with pytest.raises(ValueError, match=r"sizes must be a list \(each item a whole number\)"):
            OutsideConfig(sizes=sizes)


def test_settings_are_stored_as_plain_values():
    config = RainbowPromptConfig(layers=range(2), image_size=np.int64(16), gate_rate=3)
    assert RainbowPromptConfig.from_dict(json.loads(json.dumps(config.to_dict()))) == config


def test_compiled_layers_give_the_same_model_from_a_few_graphs(monkeypatch):
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return graph

    expected = probe(teach(tiny.first_task_model(), TASKS, batch_size=6))
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record, fullgraph=True))
    model = teach(tiny.first_task_model(), TASKS[:2], batch_size=6, compile=True)
    compiled = len(graphs)
    assert_close(probe(teach(model, TASKS[2:], batch_size=6, compile=True)), expected, atol=1e-3, rtol=0)
    assert len(graphs) == compiled > 0  # a further task needs none


@pytest.mark.parametrize(
    ("method", "settings", "optimizer", "rates"),
    [
        ("l2p", {}, torch.optim.Adam, [[0.03 * 8 / 256]] * 5),
        ("l2p", {"learning_rate": 0.1}, torch.optim.Adam, [[0.1]] * 5),
        ("hide-prompt", {"learning_rate": 1}, torch.optim.Adam, [[1, 0.1]] * 3 + [[0.1, 0.01]] * 2),
        ("cprompt", {}, torch.optim.SGD, [[0.01 * share] for share in (1, 0.9045, 0.6545, 0.3455, 0.0955)]),
    ],
)
def test_a_methods_recipe_sets_the_optimiser(method, settings, optimizer, rates, monkeypatch):
    seen, step = [], TrainingLoop._step

    def record(loop, *arguments):
        step(loop, *arguments)
        seen.append([group["lr"] for group in loop.optimizer.param_groups])
        assert type(loop.optimizer) is optimizer

    monkeypatch.setattr(TrainingLoop, "_step", record)
    teach(tiny.first_task_model(method), TASKS[:1], epochs=None, steps=5, **settings)
    assert seen == [pytest.approx(one, rel=1e-3) for one in rates]


@pytest.mark.parametrize("method", METHODS)
def test_no_method_mirrors_images_unless_it_is_asked_to(method):
    """That would make b and d one class. Whatever is cropped out of this picture is brighter on its right."""
    model = tiny.first_task_model(method)
    ramp = Image.linear_gradient("L").rotate(90)
    for seed in range(10):
        (square,) = model.preprocessing.frames(ramp, model.method.recipe.augmentation, random.Random(seed)).to_array()
        assert square[:, 0].mean() < square[:, -1].mean()


def test_transformers_training_arguments_are_refused_at_once(tmp_path):
    with pytest.raises(TypeError, match="TrainingConfig"):
        ContinualTrainer(tiny.first_task_model(), transformers.TrainingArguments(tmp_path, report_to="none"))


def test_an_accelerators_tracker_logs_without_being_started(tmp_path):
    accelerator = Accelerator(log_with="tensorboard", project_dir=tmp_path)
    ContinualTrainer(tiny.first_task_model(), TrainingConfig(steps=2), accelerator).train_task(
        tiny.dataset(tiny.TASKS[0])
    )
    accelerator.end_training()
    events = b"".join(path.read_bytes() for path in tmp_path.rglob("events*"))
    assert b"loss/total" in events and b"task/classes" in events


def test_an_accelerators_kwargs_handlers_are_honoured():
    def logits(precision, *handlers):
        config = TrainingConfig(steps=3, precision=precision)
        trainer = ContinualTrainer(tiny.first_task_model(), config, Accelerator(kwargs_handlers=list(handlers)))
        trainer.train_task(tiny.dataset(tiny.TASKS[0]))
        return probe(trainer.model)

    assert torch.equal(logits("bf16", AutocastKwargs(enabled=False)), logits("fp32"))
    assert not torch.equal(logits("bf16"), logits("fp32"))
