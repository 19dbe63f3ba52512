import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from continual_prompts import RainbowPromptConfig
from continual_prompts.backbones.prompts import Prefix
from continual_prompts.methods.rainbow import LOGIT_BOUND, Evolver, Gate

from .. import tiny

SWITCHES = [
    {},
    {"task_conditioning": "literal"},
    {"task_conditioning": "off"},
    {"task_level": False},
    {"feature_level": False},
    {"alignment": False},
]


def attend(queries, keys, values, width):
    rows = []
    for query in queries:
        weights = [math.exp(query @ key / math.sqrt(width)) for key in keys]
        rows.append(sum(weight * value for weight, value in zip(weights, values, strict=True)) / sum(weights))
    return torch.stack(rows)


def evolve_by_hand(evolver, layer, prompts, embedding):
    config, (length, width), evolved = evolver.config, prompts[0].shape, []

    def matrix(name):
        return getattr(evolver, name).weight[layer]

    def norm(module, rows):
        return F.layer_norm(rows, (width,), module.gain[layer].flatten(), module.bias[layer].flatten())

    for prompt in prompts:
        if config.task_conditioning == "literal":
            prompt = attend([embedding] * length, prompt, prompt, width)
        elif config.task_conditioning == "rows":
            prompt = length * attend([embedding], prompt, torch.eye(length).double(), width).T * prompt
        query, key, value = prompts[-1] @ matrix("query"), prompt @ matrix("key"), prompt @ matrix("value")
        if config.task_level:
            value = attend(query, key, value, config.projection_dim)
        if config.feature_level:
            value = attend(query.T, key.T, value.T, config.projection_dim).T
        rows = norm(evolver.transform_norm, prompt + value @ matrix("output"))
        if config.alignment:
            rows = norm(evolver.align_norm, rows + (rows @ matrix("down")).clamp(min=0) @ matrix("up"))
        evolved.append(rows)
    return sum(evolved) / len(evolved)


@pytest.mark.parametrize("switch", SWITCHES, ids=str)
@pytest.mark.parametrize("tasks", [1, 3])
@torch.no_grad()
def test_the_evolver_follows_the_equations(switch, tasks):
    torch.manual_seed(tasks)
    evolver = Evolver(2, 10, RainbowPromptConfig(projection_dim=5, alignment_dim=3, **switch)).double()
    for parameter in evolver.parameters():
        parameter.normal_(std=0.5)
    prompts, embedding = torch.randn(2, tasks, 4, 10).double(), torch.randn(10).double()
    expected = [evolve_by_hand(evolver, layer, list(prompts[layer]), embedding) for layer in range(2)]
    assert_close(evolver(prompts, embedding, tasks), torch.stack(expected))


def test_the_parameter_count_is_the_papers():
    evolver = Evolver(12, 768, RainbowPromptConfig(projection_dim=56, alignment_dim=28))
    matrices = sum(weight.numel() for name, weight in evolver.named_parameters() if name.endswith("weight"))
    model = tiny.teach(tiny.first_task_model())
    per_task = model.method.memory["base_prompts"].numel() // 2 * (12 * 768) // (3 * 24)  # scaled up to ViT-B/16
    assert (round(20 * per_task / 1e6, 2), round(matrices / 1e6, 2)) == (3.69, 2.58)


def test_soft_gates_are_a_gumbel_softmax():
    torch.manual_seed(0)
    gate = Gate(range(50_000), rate=10, temperature=0.5)
    alpha = gate.logits.sigmoid().detach()
    expected = F.gumbel_softmax(torch.stack([alpha, 1 - alpha], dim=1).log(), tau=0.5)[:, 0]
    levels = torch.tensor([0.02, 0.05, 0.1, 0.25, 0.5, 0.75])
    shares_below = (gate.log_gates().exp().unsqueeze(1) < expected.quantile(levels)).float().mean(dim=0)
    assert_close(shares_below, levels, atol=0.01, rtol=0)
    assert len(gate.decide()) / 50_000 == pytest.approx(alpha[0].item(), abs=0.01)


def test_the_sparsity_loss_is_bounded_and_one_layer_stays_open():
    torch.manual_seed(0)
    gate = Gate(range(3, 6), rate=10, temperature=1)
    gate.position.data = torch.tensor([-100, -0.2, -100])
    assert gate.sparsity_loss() > -3 * (LOGIT_BOUND + 0.1)
    assert gate.decide() == (4,)


@pytest.mark.parametrize("switch", [*SWITCHES, {"layers": [0, 2]}], ids=str)
def test_every_ablation_learns(switch):
    model = tiny.teach(
        tiny.first_task_model(classifier="paper", **switch), tiny.TASKS[:1], epochs=10, learning_rate=0.03
    )
    assert tiny.trainer_for(model).evaluate(tiny.dataset(tiny.TASKS[0], seed=1)).accuracy > 0.8
    if "layers" in switch:
        assert model.method.task_tensors[0]["gates"].tolist() == [[True, False, True]]


def test_the_three_losses_are_eq_7():
    model, data = (
        tiny.first_task_model(classifier="paper", sparsity_weight=0.5, matching_weight=2),
        tiny.dataset(["a", "b"]),
    )
    model.begin_task(data)
    pixels, learner = model.preprocess(data[:]["image"]), model.active_task.learner
    cosine = F.cosine_similarity(model.method.backbone.image(pixels), learner.embedding[None]).mean()
    expected = {
        "classification": torch.tensor(math.log(2)),  # the head starts at zero
        "sparsity": 0.5 * learner.gate.logits.sigmoid().log().sum(),
        "matching": 2 * (1 - cosine),
    }
    output = model(pixels, torch.tensor([0] * 6 + [1] * 6))
    assert_close(output.losses, expected)
    assert_close(output.loss, sum(expected.values()))
    model.set_progress(0.5)
    assert "sparsity" not in model(pixels, torch.zeros(12).long()).losses


def test_each_image_picks_its_own_stored_prompt_and_the_evolver_stays_idle(monkeypatch):
    model = tiny.teach(tiny.first_task_model(classifier="paper"), tiny.TASKS)
    monkeypatch.delattr(Evolver, "forward")
    encoder, tasks, picked, expected = model.method.backbone.image, model.method.task_tensors, set(), []
    for task, gates in zip(tasks, torch.tensor([[1, 1, 0], [0, 1, 0], [1, 0, 1]]), strict=True):
        task["gates"].copy_(gates)
    for pixels in model.preprocess(tiny.probe_images()).split(1):
        task = max(tasks, key=lambda task: F.cosine_similarity(task["key"], encoder(pixels)))
        prefixes = {
            i: Prefix(rows[None, :10], rows[None, 10:])
            for i, rows in enumerate(task["prompt"][0])
            if task["gates"][0, i]
        }
        feature = encoder(pixels, prefixes)[0]
        expected.append(torch.cat([one["head/weight"] @ feature + one["head/bias"] for one in tasks]))
        picked.add(task)
    assert len(picked) > 1
    assert_close(tiny.probe(model), torch.stack(expected))


def test_each_query_is_computed_once_however_many_epochs():
    model, images = tiny.first_task_model(classifier="paper"), []
    model.method.backbone.image.register_forward_hook(
        lambda encoder, inputs, features: images.append(0 if features.requires_grad else len(features))
    )
    tiny.teach(model, tiny.TASKS[:1], epochs=3)
    assert sum(images) == 18


def test_the_papers_classifier_refuses_a_task_of_one_class():
    with pytest.raises(ValueError, match="one class teaches nothing"):
        tiny.teach(tiny.first_task_model(classifier="paper"), [["ant"]])


@torch.no_grad()
def test_steps_sample_earlier_tasks_without_bias_and_the_stored_prompt_has_them_all():
    model = tiny.teach(tiny.first_task_model(sampled_tasks=1, warm_start=False))
    model.begin_task(data := tiny.dataset(tiny.TASKS[2]))
    learner = model.active_task.learner.train()
    everything = torch.cat([learner.earlier_prompts, learner.base_prompt.unsqueeze(1)], dim=1)
    exact = learner.evolver(everything, learner.embedding, 3)
    torch.manual_seed(0)
    estimates = torch.stack([learner.evolved_prompt() for _ in range(12)]).unique(dim=0)
    assert len(estimates) == 2
    assert_close(estimates.mean(dim=0), exact)
    model.end_task(data)
    assert_close(model.method.task_tensors[2]["prompt"][0], exact)
