"""Each compared method's central equation, against a calculation of its own."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from continual_prompts.backbones.prompts import Prefix
from continual_prompts.methods.baselines.dualprompt import extended
from continual_prompts.methods.baselines.hide_prompt import Centroids

from .. import tiny
from ..tiny import TASKS, dataset, probe, teach

LABELS = torch.tensor([0] * 6 + [1] * 6)


def taught(method, tasks=2, **settings):
    model = tiny.first_task_model(method, **settings)
    return teach(model, TASKS[:tasks], learning_rate=0.03), [one.as_dict() for one in model.method.task_tensors]


def in_last_task(model):
    """The learner with its parameters shaken, the task's pixels, and its losses."""
    torch.manual_seed(0)
    model.begin_task(data := dataset(TASKS[2]))
    for parameter in model.active_task.trainable.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    pixels = model.preprocess(data[:]["image"])
    return model.active_task.learner, pixels, model(pixels, LABELS + 5).losses


def each_probe_image(model):
    return model.preprocess(tiny.probe_images()).split(1)


def stock_tokens(pixels, inserted):
    """A stock ViT's tokens before its final norm, with rows inserted after the class token."""
    base = tiny.make_base("vit")
    hidden = base.embeddings(pixels)
    for index, layer in enumerate(base.layers):
        if index in inserted:
            hidden = torch.cat([hidden[:, :1], inserted[index].expand(len(hidden), -1, -1), hidden[:, 1:]], dim=1)
        hidden = layer(hidden)
    return hidden


def under(model, pixels, rows_by_layer):
    prefixes = {layer: Prefix(*rows[None].chunk(2, dim=1)) for layer, rows in rows_by_layer.items()}
    return model.method.backbone.image(pixels, prefixes)


def all_heads(tasks, features):
    return torch.cat([features @ task["head/weight"].T + task["head/bias"] for task in tasks], dim=1)


def stock_text(clip, context, name):
    """A stock CLIP's feature for the words `name`, with `context` after the start token."""
    ids = tiny.tokenizer()(name).input_ids
    ids = torch.tensor([[ids[0], *[0] * len(context), *ids[1:]]])

    def put_context(module, inputs, tokens):
        return torch.cat([tokens[:, :1], context[None], tokens[:, 1 + len(context) :]], dim=1)

    with clip.text_model.embeddings.token_embedding.register_forward_hook(put_context):
        return clip.text_projection(clip.text_model(ids).pooler_output)


def test_l2p_reads_the_outputs_of_its_nearest_prompts():
    (model, tasks), base, expected = taught("l2p"), tiny.make_base("vit"), []
    pool, keys = tasks[-1]["pool"][0], tasks[-1]["keys"][0]
    for pixels in each_probe_image(model):
        query = base(pixels).last_hidden_state[0, 0]
        nearest = sorted(range(10), key=lambda index: -F.cosine_similarity(keys[index], query, dim=0))[:4]
        tokens = base.layernorm(stock_tokens(pixels, {0: pool[nearest].flatten(0, 1)}))
        expected.append(all_heads(tasks, tokens[:, 1:41].mean(dim=1)))
    assert_close(probe(model), torch.cat(expected), atol=1e-4, rtol=1e-4)
    learner, pixels, losses = in_last_task(model)
    similarity = F.cosine_similarity(base(pixels).last_hidden_state[:, :1], learner.keys, dim=-1)
    assert_close(losses["matching"], -similarity.sort().values[:, -4:].sum() / 12)


def test_dualprompt_joins_the_newest_general_prefix_and_the_nearest_tasks_expert():
    (model, tasks), expected, picked = taught("dualprompt", 3), [], set()
    for pixels in each_probe_image(model):
        query = model.method.backbone.image(pixels)
        picked.add(index := max(range(3), key=lambda index: F.cosine_similarity(tasks[index]["key"], query)))
        rows = {0: tasks[-1]["prompt"][0, 0], 1: tasks[-1]["prompt"][0, 1], 2: tasks[index]["prompt"][0, 2]}
        expected.append(all_heads(tasks, under(model, pixels, rows)))
    assert len(picked) > 1
    assert_close(probe(model), torch.cat(expected), atol=1e-4, rtol=1e-4)


def test_pgp_projects_key_gradients_off_the_earlier_attention_queries():
    model, _ = taught("dualprompt-pgp", protected_share=0.8)
    learner, pixels, losses = in_last_task(model)
    (projected,) = torch.autograd.grad(losses["classification"], learner.prompt)
    logits = learner.head(under(model, pixels, dict(enumerate(learner.prompt[0]))))
    (plain,) = torch.autograd.grad(F.cross_entropy(logits, LABELS), learner.prompt)
    for layer in range(3):
        basis, (keys, values) = model.method.memory[f"basis/layer_{layer}"], plain[0, layer].chunk(2)
        assert 0 < basis.shape[1] < 24
        assert_close(projected[0, layer], torch.cat([keys - keys @ basis @ basis.T, values]))
    base, basis = tiny.make_base("vit"), model.method.memory["basis/layer_0"]
    hidden = base.embeddings(model.preprocess(dataset(TASKS[1])[:]["image"]))
    queries = base.layers[0].attention.q_proj(base.layers[0].layernorm_before(hidden))
    assert 0.8 <= (queries @ basis).square().sum() / queries.square().sum() < 0.9


@pytest.mark.parametrize(("share", "axes"), [(0.1, [3]), (0.5, [3, 0]), (0.75, [3, 0, 1]), (1, [3, 0, 1, 2])])
def test_pgp_adds_the_fewest_directions(share, axes):
    moment = torch.diag(torch.tensor([4.0, 3, 2, 1])).double()
    assert_close(extended(torch.eye(4)[:, 3:], moment, share).abs(), torch.eye(4)[:, axes])


def test_coda_prompt_sums_components_by_attended_cosines():
    (model, tasks), expected = taught("coda-prompt"), []
    for pixels in each_probe_image(model):
        query, rows = model.method.backbone.image(pixels)[0], dict.fromkeys(range(3), 0)
        for task, index, layer in itertools.product(tasks, range(10), range(3)):
            weight = F.cosine_similarity(query * task["attention"][index, layer], task["keys"][index, layer], dim=0)
            rows[layer] += weight * task["prompts"][index, layer].view(8, 24)
        expected.append(all_heads(tasks, under(model, pixels, rows)))
    assert_close(probe(model), torch.cat(expected), atol=1e-4, rtol=1e-4)


def test_coda_prompts_new_components_start_orthonormal_to_the_earlier():
    model, tasks = taught("coda-prompt", 1)
    model.begin_task(dataset(TASKS[1]))
    for name, layer in itertools.product(("prompts", "keys", "attention"), range(3)):
        new = model.active_task.learner.get_parameter(name)[:, layer]
        assert_close(new @ torch.cat([new, tasks[0][name][:, layer]]).T, torch.eye(10, 20))


def test_coda_prompts_orthogonality_loss():
    model, tasks = taught("coda-prompt", components=2, orthogonality_weight=0.1)
    (learner, _, losses), expected = in_last_task(model), 0
    for name, layer in itertools.product(("prompts", "keys", "attention"), range(3)):
        rows = torch.cat([*(task[name] for task in tasks), learner.get_parameter(name)])[:, layer]
        expected += F.mse_loss(rows @ rows.T, torch.eye(6))
    assert_close(losses["orthogonality"], 0.1 * expected)


def test_cprompts_four_losses():
    model, tasks = taught("cprompt", prompt_length=3)
    learner, pixels, losses = in_last_task(model.eval())
    features = stock_tokens(pixels, {0: learner.prompt[0, 0], 2: learner.prompt[0, 1]})[:, 0]
    keys, smoothing = torch.cat([task["keys"] for task in tasks] + [learner.keys]), []
    for feature, task in itertools.product(features, tasks):
        old = task["head/weight"] @ feature + task["head/bias"]
        temperature = 1.2 if old.max() >= learner.head(feature).max() else 1
        smoothing.append(-(old / temperature).softmax(dim=0) @ old.log_softmax(dim=0))
    expected = {
        "auxiliary": F.cross_entropy(learner.auxiliary_head(features), LABELS),
        "smoothing": torch.stack(smoothing).mean(),
        "keys": F.cross_entropy(F.cosine_similarity(stock_tokens(pixels, {})[:, :1], keys, dim=-1), LABELS + 5),
        "classification": F.cross_entropy(learner.head(features), LABELS),
    }
    assert_close(losses, expected, atol=1e-4, rtol=1e-4)
    # In training, the last is under any task's prompt.
    prompts = [*(task["prompt"][0] for task in tasks), learner.prompt[0]]
    heads = (learner.head(stock_tokens(pixels[:1], {0: prompt[0], 2: prompt[1]})[:, 0]) for prompt in prompts)
    possible = torch.stack([F.cross_entropy(logits, LABELS[:1]) for logits in heads])
    drawn = torch.stack([model.train()(pixels[:1], LABELS[:1] + 5).losses["classification"] for _ in range(20)])
    distances, nearest = (drawn[:, None] - possible).abs().min(dim=1)
    assert distances.max() < 1e-4 and set(nearest.tolist()) == {0, 1, 2}


def test_cprompt_takes_the_prompt_of_the_nearest_class_key():
    model = teach(tiny.make_model("cprompt", prompt_length=3), TASKS, learning_rate=1.0)
    tasks, expected, picked = [one.as_dict() for one in model.method.task_tensors], [], set()
    for pixels in each_probe_image(model):
        query = stock_tokens(pixels, {})[:, 0]
        picked.add(index := max(range(3), key=lambda index: F.cosine_similarity(tasks[index]["keys"], query).max()))
        early, late = tasks[index]["prompt"][0]
        expected.append(all_heads(tasks, stock_tokens(pixels, {0: early, 2: late})[:, 0]))
    assert len(picked) > 1
    assert_close(probe(model), torch.cat(expected), atol=1e-4, rtol=1e-4)


def test_cprompt_stays_stable_where_features_are_long_before_the_final_norm():
    base = tiny.make_base("vit")
    base.layers[-1].mlp.fc2.weight.data *= 1000
    model = tiny.make_model("cprompt", base, prompt_length=3)
    assert model.method.encode(model.preprocess(tiny.probe_images())).norm(dim=1).min() > 20
    prompts = teach(model, TASKS[:1], epochs=None, steps=10).method.stacked("prompt")
    assert prompts.norm() < 0.5  # It starts at 0.07, and ten clipped steps add at most 0.2.


def test_cprompts_draws_do_not_depend_on_how_a_step_is_split():
    whole, split = (
        teach(tiny.make_model("cprompt"), learning_rate=1.0, batch_size=12 // parts, gradient_accumulation_steps=parts)
        for parts in (1, 12)
    )
    assert_close(split.method.stacked("prompt"), whole.method.stacked("prompt"), atol=1e-6, rtol=1e-4)


def test_convprompt_weights_convolved_maps_by_the_class_token():
    model, tasks = taught("convprompt", prefix_length=2, kernel_size=3, generators=3, layers=(0, 1))
    last, pixels, base = tasks[-1], each_probe_image(model)[0], tiny.make_base("vit")
    assert [len(task["kernels"]) for task in tasks] == [3, 2]
    norms = [module for module in base.modules() if isinstance(module, torch.nn.LayerNorm)]
    for norm, (gain, bias) in zip(norms, last["norms"], strict=True):
        assert not torch.equal(norm.weight, gain)
        norm.load_state_dict({"weight": gain, "bias": bias})
    changed, generators = (
        tiny.make_model("simplecil", base),
        [(one, i) for one in tasks for i in range(len(one["keys"]))],
    )

    def generated(layer, class_token):
        hidden = (last["hidden/weight"] @ class_token + last["hidden/bias"]).relu()
        projected, rows = last["output/weight"] @ hidden + last["output/bias"], torch.zeros(2, 2, 2, 12)
        for (task, index), side, row, head, column in itertools.product(generators, *map(range, rows.shape)):
            window = last["maps"][layer, side, head, row : row + 3, column : column + 3]
            value = (window * task["kernels"][index, layer, side, head]).sum() + task["biases"][
                index, layer, side, head
            ]
            rows[side, row, head, column] += F.cosine_similarity(projected, task["keys"][index, layer], dim=0) * value
        return rows.view(4, 24)

    first = generated(0, base.embeddings(pixels)[0, 0])
    prompts = {
        0: Prefix.halves(first[None]),
        1: lambda hidden: Prefix.halves((generated(1, hidden[0, 0]) + first)[None]),
    }
    features = changed.method.backbone.image(pixels, prompts)
    assert_close(model(pixels).logits, all_heads(tasks, F.layer_norm(features, (24,))), atol=1e-4, rtol=1e-4)


def test_convprompts_drift_and_stored_head():
    model, tasks = taught("convprompt")
    learner, pixels, losses = in_last_task(model)
    moved = {"maps": learner.maps} | {
        n.replace(".", "/"): p for n, p in learner.named_parameters() if n[:6] in ("hidden", "output")
    }
    assert_close(losses["drift"], 0.01 * sum((now - tasks[-1][name]).abs().sum() for name, now in moved.items()))
    assert [learner.relative_rate(name) for name in ("norms", "maps")] == [0.005, 1]
    in_training = model(pixels).logits[:, 5:]
    model.end_task(dataset(TASKS[2]))
    assert_close(model(pixels).logits[:, 5:], in_training, atol=1e-4, rtol=1e-4)


def test_hide_prompts_blend_and_repulsion():
    model, tasks = taught("hide-prompt", temperature=20)
    learner, pixels, losses = in_last_task(model)
    blend = 0.99 * learner.prompt + 0.01 * (tasks[0]["prompt"] + tasks[1]["prompt"]) / 2
    points = torch.cat([model.method.memory["centroids/head/means"], under(model, pixels, dict(enumerate(blend[0])))])
    assert_close(losses["repulsion"], 0.1 * F.cross_entropy(points @ points.T / 20, torch.arange(5 + 12)))
    model.end_task(dataset(TASKS[2]))
    assert_close(model.method.task_tensors[2]["prompt"], blend)


def test_hide_prompts_recalibration_lets_tasks_compete():
    with_it, without = (
        tiny.trainer_for(taught("hide-prompt", 3, recalibration_epochs=epochs)[0]) for epochs in (30, 0)
    )
    images = dataset(with_it.model.class_names, seed=1)
    assert with_it.evaluate(images).accuracy > max(0.9, without.evaluate(images).accuracy)


def test_hide_prompts_selector_finds_the_task_also_after_retiring_in_inference_mode():
    model, _ = taught("hide-prompt", 3)
    with torch.inference_mode():
        model.retire_class(TASKS[0][0])
    pixels = model.preprocess([tiny.pictures(names[-1], 1, seed=1)[0] for names in TASKS])
    assert model.method.affinity(pixels).argmax(dim=1).tolist() == [0, 1, 2]


def test_centroids_find_a_classs_modes_and_draw_classes_evenly():
    torch.manual_seed(0)
    modes = torch.tensor([[-9.0, 0], [9, 0], [0, 9]])
    features, labels = modes.repeat_interleave(200, 0) + 0.5 * torch.randn(600, 2), (torch.arange(600) >= 400).long()
    none = Centroids.restore({}, "", 2)
    centroids = none.joined(features[:400], labels[:400], 2).joined(features[400:], labels[400:], 1)
    assert_close(centroids.means, modes, atol=0.15, rtol=0)
    drawn, classes = next(centroids.samples(4000))
    assert classes.float().mean() == pytest.approx(0.5, abs=0.03)
    assert_close(drawn[classes == 1].std(dim=0), torch.tensor([0.5, 0.5]), atol=0.07, rtol=0)
    assert len(none.joined(features[:9], labels[:9], 10).means) == 1


@pytest.mark.parametrize("class_specific", [False, True])
def test_coop_is_stock_clip_with_learned_words(class_specific):
    (model, tasks), clip = taught("coop", class_specific=class_specific), tiny.make_base("clip")
    contexts = torch.cat([task["context"] for task in tasks]) if class_specific else [tasks[-1]["context"][0]] * 5
    assert not torch.equal(tasks[0]["context"][0], tasks[1]["context"][0])
    texts = torch.cat(
        [stock_text(clip, *pair) for pair in zip(contexts, (f"{n}." for n in model.class_names), strict=True)]
    )
    images = clip.visual_projection(clip.vision_model(model.preprocess(tiny.probe_images())).pooler_output)
    assert_close(
        probe(model), clip.logit_scale.exp() * F.normalize(images) @ F.normalize(texts).T, atol=1e-4, rtol=1e-4
    )


def test_attriclips_three_losses():
    (model, _), clip, logits, distances = (
        taught("attriclip", pool_size=4, prompt_length=2),
        tiny.make_base("clip"),
        [],
        [],
    )
    learner, pixels, losses = in_last_task(model)
    for image in clip.visual_projection(clip.vision_model(pixels).pooler_output):
        similarity, order = F.cosine_similarity(image[None], learner.keys).sort(descending=True)
        texts = torch.cat([stock_text(clip, learner.prompts[order[:3]].flatten(0, 1), f"{name}.") for name in TASKS[2]])
        logits.append(clip.logit_scale.exp() * F.cosine_similarity(image[None], texts))
        distances.append(1 - similarity[:3])
    pairs = itertools.combinations([stock_text(clip, prompt, "") for prompt in learner.prompts], 2)
    expected = {
        "classification": F.cross_entropy(torch.stack(logits), LABELS),
        "matching": 0.7 * torch.cat(distances).mean(),
        "diversity": 0.3 * torch.cat([F.cosine_similarity(*pair).abs() for pair in pairs]).mean(),
    }
    assert_close(losses, expected, atol=1e-4, rtol=1e-4)


def test_attriclip_predicts_as_its_last_task_trained():
    model, _ = taught("attriclip", pool_size=4, prompt_length=2)
    _, pixels, _ = in_last_task(model)
    in_training = model(pixels).logits[:, 5:]  # which the test above checks
    model.end_task(dataset(TASKS[2]))
    assert_close(model(pixels).logits[:, 5:], in_training, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("method", "names"),
    [
        ("l2p", ["pool", "keys"]),
        ("dualprompt", ["prompt"]),
        ("cprompt", ["prompt"]),
        ("convprompt", ["maps", "norms", "hidden/weight"]),
        ("hide-prompt", ["prompt"]),
        ("coop", ["context"]),
        ("attriclip", ["keys", "prompts"]),
    ],
)
def test_a_task_starts_from_what_the_last_one_left(method, names):
    model, (first,) = taught(method, 1)
    model.begin_task(dataset(TASKS[1]))
    for name in names:
        assert_close(model.active_task.learner.get_parameter(name.replace("/", ".")).data, first[name])


@pytest.mark.parametrize("method", ["l2p", "dualprompt", "dualprompt-pgp", "cprompt", "hide-prompt"])
def test_predictions_are_not_the_batchs_vote(method):
    model = teach(tiny.first_task_model(method), TASKS, learning_rate=1.0)
    pixels, own = model.preprocess(tiny.probe_images()), model.method
    alone = torch.cat([model(image).logits for image in pixels.split(1)])
    voted = own.classify_by(pixels, own.vote(own.affinity(pixels)).expand(len(pixels), -1))
    assert (probe(model) - alone).abs().max() < (voted - alone).abs().max() / 10


def test_coop_refuses_a_context_that_nothing_would_train():
    with pytest.raises(ValueError, match="one class"):
        teach(tiny.make_model("coop", class_specific=True), [["fox"]])


@pytest.mark.parametrize(
    "method", ["l2p", "dualprompt", "dualprompt-pgp", "coda-prompt", "cprompt", "convprompt", "hide-prompt"]
)
def test_a_tasks_feature_never_changes_so_the_statistics_serve_it_too(method):
    model = teach(tiny.first_task_model(method, classifier="statistics", second_pass_threshold=1), [["fox"], TASKS[0]])
    pixels, tasks = model.preprocess(tiny.probe_images()), torch.arange(14) % 2
    before = model.method.encode(pixels, tasks)
    assert_close(teach(copy.deepcopy(model), TASKS[1:2]).method.encode(pixels, tasks), before)
    assert tiny.trainer_for(model).evaluate(dataset(model.class_names, seed=1)).accuracy > 0.9


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("l2p", {"selected": 11}, "at most pool_size"),
        ("attriclip", {"selected": 11}, "at most pool_size"),
        ("cprompt", {"layers": (0, 3)}, "0 to 2"),
        ("dualprompt", {"layers": (0, 1)}, "general_layers must leave"),
        ("coda-prompt", {"components": 25}, "at most 24"),
    ],
)
def test_impossible_settings_are_refused(method, settings, message):
    with pytest.raises(ValueError, match=message):
        tiny.first_task_model(method, **settings)


@pytest.mark.parametrize(
    ("method", "kind", "length"),
    [("l2p", "vit", 10), ("l2p", "dinov2", 1), ("cprompt", "vit", 50), ("cprompt", "clip", 5)],
)
def test_only_a_vit_gets_the_papers_long_prompts(method, kind, length):
    assert tiny.first_task_model(method, tiny.make_base(kind)).config.prompt_length == length
