"""`make test-gpu`. With a GPU, the trainer puts the rest of the suite on it too."""

import pytest
import torch
from torch.testing import assert_close

from continual_prompts import ContinualModel
from continual_prompts.training.loop import TrainingLoop

from . import tiny

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.mark.parametrize("variant", tiny.variants())
@pytest.mark.parametrize("precision", ["auto", "fp32", "fp16"])
def test_what_a_gpu_learns_predicts_the_same_on_a_cpu(variant, precision, tmp_path):
    method, settings = tiny.variants()[variant]
    model = tiny.teach(tiny.make_model(method, **settings), precision=precision, gradient_checkpointing=True)
    assert model.device.type == "cuda"
    model.save_pretrained(tmp_path)
    on_cpu = ContinualModel.from_pretrained(tiny.make_base(tiny.kind_for(method)), tmp_path)
    assert_close(tiny.probe(on_cpu), tiny.probe(model), atol=2e-2, rtol=0)
    pixels = model.preprocess(tiny.probe_images())
    assert_close(model(pixels[:1]).logits, model(pixels).logits[:1], atol=2e-2, rtol=0)
    assert tiny.probe(tiny.teach(on_cpu, tiny.TASKS[2:], precision=precision)).isfinite().all()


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
    assert len(tiny.teach(tiny.make_model(method), epochs=None, steps=10, precision="auto").task_names) == 2


def test_compiled_layers_learn_the_same():
    eager, compiled = (tiny.probe(tiny.teach(tiny.make_model(), compile=choice)) for choice in (False, True))
    assert_close(compiled, eager, atol=5e-2, rtol=0)
