"""Copies and bursts count as one scene, in learning, evaluating and calibrating."""

import io
import random

import numpy as np
import pytest
import torch
from PIL import Image

from continual_prompts.data.images import scenes

from .. import tiny
from ..editing.test_corrections import learned, reloaded
from ..tiny import trainer_for

NAMES = tiny.TASKS[0]


def photograph(name, seed, size=(128, 96)):
    """The class's colours, under blobs of many sizes."""
    generator = np.random.default_rng([seed, *name.encode()])
    layers = [tiny.pictures(name, 1)[0]]
    layers += [Image.fromarray(generator.integers(256, size=(edge, edge, 3), dtype=np.uint8)) for edge in (6, 12, 24)]
    pixels = np.average([layer.resize(size) for layer in layers], axis=0, weights=[5, 1, 1, 1])
    return Image.fromarray(pixels.astype(np.uint8))


def photographs(count, start=0):
    return [(photograph(name, seed), name) for name in NAMES for seed in range(start, start + count)]


def copy_of(image, seed):
    rng = random.Random(seed)
    scale = rng.choice([0.6, 0.8, 1, 1.7])
    file = io.BytesIO()
    image.resize((round(scale * image.width), round(scale * image.height))).save(
        file, "jpeg", quality=rng.randint(60, 95)
    )
    return file.getvalue()


def copies(data):
    return [(copy_of(image, seed), label) for seed, (image, label) in enumerate(data)]


def bursts(data, frames=8):
    def frame(image, shift):
        return image.resize(image.size, box=(shift, 0, image.width - 2 + shift, image.height)).point(
            lambda v: v + 9 * shift
        )

    return [(frame(image, 2 * step / frames), label) for image, label in data for step in range(frames)]


@pytest.fixture
def model(tmp_path):
    return reloaded(learned([photographs(12)]), tmp_path)


def test_copies_of_learned_images_are_known(model):
    report = trainer_for(model).evaluate(copies(photographs(12)) + photographs(10, start=50))
    assert (report.images, report.learned_images) == (66, 36)
    with pytest.raises(ValueError, match=r"there are 0\. Left out: 36 image"):
        trainer_for(model).calibrate(copies(photographs(12)), max_error=0.3)
    task = trainer_for(model).train_task(copies(photographs(12)) + photographs(10, start=50))
    assert task.known_images >= 35 and task.images >= 30


def test_a_burst_counts_once(model):
    held_out = photographs(5, start=50)
    once, often = (trainer_for(model).evaluate(data) for data in (held_out, held_out + bursts(held_out) + held_out))
    assert (often.images, often.repeated_images, often.interval) == (15, 135, once.interval)
    with pytest.raises(ValueError, match=r"there are 15\..* 105 repeat"):
        trainer_for(model).calibrate(bursts(held_out), max_error=0.1)


def test_no_scene_both_trains_and_judges():
    by_scene = trainer_for(tiny.make_model()).plan_task(bursts(photographs(8), frames=4)).is_held_out.view(24, 4)
    assert by_scene.all(dim=1).sum() == by_scene.any(dim=1).sum() == 8


def test_a_fixed_cameras_pictures_stay_apart_where_a_detail_decides():
    def part(seed, label):
        pixels = np.array(photograph("ant", 0)) + np.random.default_rng(seed).normal(0, 4, (96, 128, 3))
        pixels[40:42, 60:62] -= 60 * (label == "scratched")
        return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), label

    parts = [part(seed, ["whole", "scratched"][seed % 2]) for seed in range(120)]
    model = learned([parts[:60]])
    report = trainer_for(model).evaluate(parts[60:])
    assert report.images >= 57 and report.learned_images <= 3
    assert trainer_for(model).train_task(parts[60:], same_classes=True).images == 60


def test_blank_pictures_of_other_colours_are_other_scenes(model):
    blanks = [(Image.new("RGB", (20, 20), (level, 0, 0)), "ant") for level in (10, 100, 200, 200)]
    assert trainer_for(model).evaluate(blanks).images == 3


def test_a_large_jpeg_is_forgotten_though_it_was_opened_by_hand(tmp_path):
    photograph("ant", 99, size=(2000, 1500)).save(path := tmp_path / "large.jpg")
    model = learned([[*photographs(4), (path, "ant")]])
    assert model.forget([Image.open(path)]).forgotten == [str(path)]
    torch.testing.assert_close(tiny.probe(model), tiny.probe(learned([photographs(4)])), atol=0.05, rtol=0.02)


def test_an_edited_copy_never_takes_a_learned_image_out(model):
    darker = [image.point(lambda level: level // 2) for image, _ in photographs(2)]
    assert len(model.forget(darker).unknown) == 6
    report = model.add_examples([(image, "night") for image in darker] + copies(photographs(1)))
    assert (len(report.added), report.relabelled) == (9, [])


def test_a_fixed_cameras_new_frames_are_all_learned():
    def frame(place):
        pixels = np.array(photograph("ant", 0))
        pixels[40:43, place : place + 3] = 0
        return Image.fromarray(pixels), "ant"

    model = learned([[frame(0), *photographs(3, start=1)]])
    assert trainer_for(model).train_task([frame(place) for place in range(10, 110, 10)]).images == 10


def test_one_wrong_label_does_not_break_up_a_burst(model):
    noise = np.random.default_rng(0).normal(0, 4, (100, 96, 128, 3))
    frames = [(Image.fromarray(pixels), "ant") for pixels in np.uint8((photograph("ant", 50) + noise).clip(0, 255))]
    assert trainer_for(model).evaluate([*frames[1:], (frames[0][0], "bee")]).images <= 3


def test_a_copy_is_known_under_another_label(model):
    assert trainer_for(model).evaluate([(copy, "cat") for copy, _ in copies(photographs(12)[:24])]).learned_images > 18


def test_sorting_finds_what_comparing_all_pairs_would():
    generator = np.random.default_rng(0)
    hashes = generator.integers(256, size=(3000, scenes.HASH_BYTES), dtype=np.uint8)
    edited = hashes[:300] ^ np.packbits(generator.random((300, 256)) < 0.08, axis=1)
    distances = np.bitwise_count(edited[:, None] ^ hashes).sum(axis=2)
    expected = np.where(distances.min(axis=1) <= scenes.COPY, distances.argmin(axis=1), -1)
    assert (expected >= 0).sum() > 200 and (scenes.originals(edited, hashes, scenes.COPY) == expected).all()
    numbers = scenes.scene_numbers(np.concatenate([hashes, edited]), range(3300), ["ant"] * 3300)
    assert len(set(numbers)) == 3000 and (numbers[:300] == numbers[3000:]).all()


def test_the_hash_never_changes_since_models_keep_it():
    ramp = Image.fromarray((np.indices((32, 32, 3)).prod(axis=0) % 251).astype(np.uint8))
    assert scenes.perceptual_hash([ramp]).hex() == "4681728babc0e883279dbb8adadcd7a8ca0e52368996eb95556d12df8b09333b"
