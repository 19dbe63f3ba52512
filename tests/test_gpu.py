"""`make test-gpu`, which is `pytest -m gpu`. In any other run the GPU is hidden, and these are skipped."""

from importlib.util import find_spec

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel

from continual_prompts import ContinualModel, export_onnx
from continual_prompts.learning import every_task
from continual_prompts.serving.explanation import grad_cams
from continual_prompts.serving.pipeline import pipeline
from continual_prompts.training.loop import TrainingLoop

from . import tiny
from .tiny import TASKS, dataset, probe, teach

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="run with -m gpu")]


def assert_same_scores(logits, expected):
    """cuDNN may round the patch embedding to TF32, which has three digits."""
    assert_close(logits.cpu().softmax(dim=1), expected.cpu().softmax(dim=1), atol=0.02, rtol=0)


def check_on_a_cpu(model, kind, folder, precision):
    assert model.device.type == "cuda"
    model.save_pretrained(folder)
    on_cpu = ContinualModel.from_pretrained(tiny.make_base(kind), folder).cpu()
    assert_same_scores(probe(on_cpu), probe(model))
    assert_same_scores(model(model.preprocess(tiny.probe_images()[:1])).logits, probe(model)[:1])
    assert probe(teach(on_cpu, TASKS[2:], precision=precision)).isfinite().all()


@pytest.mark.parametrize("variant", tiny.variants())
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_what_a_gpu_learns_predicts_the_same_on_a_cpu(variant, precision, tmp_path):
    method, settings = tiny.variants()[variant]
    model = tiny.make_model(method, **settings, second_pass_threshold=1)  # so that no image lies on its edge
    teach(model, precision=precision, gradient_checkpointing=precision == "auto")
    check_on_a_cpu(model, tiny.kind_for(method), tmp_path, precision)


@pytest.mark.parametrize(("kind", "precision"), [("dinov2", "bf16"), ("dinov2", "fp16"), ("siglip", "fp32")])
def test_a_model_adapts_and_is_looked_after(kind, precision, tmp_path, monkeypatch):
    monkeypatch.setattr(every_task, "helps", lambda *_: True)
    model = tiny.first_task_model("rainbow", tiny.make_base(kind), adapt_every_task=True)
    trainer = tiny.trainer_for(model, precision=precision)
    assert [trainer.train_task(dataset(names, 16)).adaptation for names in TASKS[:2]] == ["adapted"] * 2
    model.add_examples([(image, "yak") for image in tiny.pictures("yak")])
    model.forget(tiny.pictures("ant", 1))
    assert trainer.evaluate(dataset(model.class_names, seed=1)).accuracy > 0.8
    assert grad_cams(model, model.preprocess(tiny.pictures("ant", 1)), 0)["model"].isfinite().all()
    check_on_a_cpu(model, kind, tmp_path, precision)


@pytest.mark.parametrize("method", ["coop", "attriclip", "protps"])
def test_float16_learns_what_float32_does_at_clips_logit_scale(method):
    base = tiny.make_base("clip")
    base.logit_scale.data = torch.tensor(100.0).log()
    models = (tiny.first_task_model(method, base, classifier="paper") for _ in range(2))
    full, half = (
        teach(model, TASKS[:1], epochs=None, steps=2, precision=precision).state.task_tensors[0]
        for model, precision in zip(models, ("fp32", "fp16"), strict=True)
    )
    assert all((half[name] - full[name]).float().norm() <= 0.2 * full[name].float().norm() for name in full)


def test_the_pipeline_goes_to_the_gpu_and_gives_predicts_answers(base_folders, tmp_path):
    model = teach(tiny.first_task_model("rainbow", AutoModel.from_pretrained(base_folders["vit"])))
    model.save_pretrained(tmp_path)
    images = [tiny.pictures(name, 1, seed=3)[0] for name in model.class_names]
    for device, expected in [(None, "cuda"), (0, "cuda"), ("cpu", "cpu"), (-1, "cpu")]:
        classify = pipeline(tmp_path, device=device, batch_size=2)
        assert classify.model.device.type == expected
        assert classify(images) == classify.model.predict(images, top_k=5, batch_size=2)
    for precision in ("fp32", "bf16", "fp16", "auto"):
        assert [best["label"] for best, *_ in pipeline(model)(images, precision=precision)] == model.class_names


@pytest.mark.skipif(not all(map(find_spec, ["onnxruntime", "onnxscript"])), reason="needs the [onnx] extra")
def test_a_model_is_exported_from_the_gpu_and_stays_there(tmp_path):
    model = teach(tiny.first_task_model())
    assert export_onnx(model, tmp_path / "model.onnx", preprocess=True) < 0.01
    assert model.device.type == "cuda" and probe(model).isfinite().all()


@pytest.mark.parametrize("method", ["rainbow", "protps"])
def test_a_step_never_waits_for_the_gpu(method, monkeypatch):
    take_step = TrainingLoop._step

    def watched(loop, objective, step, parts):
        torch.cuda.set_sync_debug_mode("error" if step in (1, 2, 8) else "default")  # the gates are drawn at step 3
        try:
            take_step(loop, objective, step, parts)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(TrainingLoop, "_step", watched)
    assert len(tiny.teach(tiny.first_task_model(method), epochs=None, steps=10, precision="auto").task_names) == 2


def test_compiled_layers_learn_the_same():
    eager, compiled = (tiny.probe(tiny.teach(tiny.first_task_model(), compile=choice)) for choice in (False, True))
    assert_close(compiled.softmax(dim=1), eager.softmax(dim=1), atol=0.05, rtol=0)
