"""The cache of decoded pixels, and the workers that fill it."""

import hashlib
import os
import pickle
import random
import shutil
import tempfile
import threading
import zlib
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from continual_prompts import load_images
from continual_prompts.data import batches
from continual_prompts.data.batches import WORKERS_VARIABLE, batches_in_threads, in_threads, worker_count
from continual_prompts.data.images import cache, reader
from continual_prompts.data.images.cache import PixelCache
from continual_prompts.data.images.inputs import UnreadableImageError
from continual_prompts.data.images.preprocessing import Preprocessing
from continual_prompts.data.labelled import LabelledImages
from continual_prompts.data.loading import images_to_learn, unlabelled_images
from continual_prompts.data.passes import pixel_values

from .. import tiny
from .test_images import DINO

NEW = Preprocessing.from_processor(DINO, 112, None)
OLD = replace(NEW, reduced_edge=None, colour_profiles=False, declared_depth=False, judges_alpha=False)


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    root = tmp_path_factory.mktemp("photographs")
    for name in ("ant", "bee"):
        (root / name).mkdir()
        for picture, size in zip(tiny.pictures(name, 3), [(900, 650), (300, 200), (40, 30)], strict=True):
            picture.resize(size).save(root / name / f"{size[0]}.jpg")
    return root


@pytest.fixture
def calls(monkeypatch):
    """How often each file is decoded and hashed."""
    counts = {"load_frames": Counter(), "content_hash": Counter()}

    def counted(function):
        def call(source, *arguments, **keywords):
            counts[function.__name__][source] += 1
            return function(source, *arguments, **keywords)

        return call

    for name in counts:
        monkeypatch.setattr(reader, name, counted(getattr(reader, name)))
    return counts


@pytest.mark.parametrize("is_loaded_first", [False, True])
def test_a_task_decodes_and_hashes_each_file_once(is_loaded_first, photographs, calls):
    data = load_images(photographs) if is_loaded_first else photographs
    assert tiny.trainer_for(tiny.first_task_model(), epochs=3).train_task(data).steps == 3
    assert [list(count.values()) for count in calls.values()] == [[1] * 6] * 2


def test_random_crops_take_one_more_decode_of_all_but_small_pictures(photographs, calls):
    images = images_to_learn(NEW, photographs)
    for seed in range(18):
        images.squares(seed % 6, NEW, "crop", random.Random(seed))
    assert [calls["load_frames"][images.image(index)] for index in range(3)] == [2, 1, 2]  # 300, 40 and 900 wide


@pytest.mark.parametrize("preprocessing", [NEW, OLD], ids=["new", "old"])
@pytest.mark.parametrize("state", ["for this model", "for any model", "joined", "full", "copied"])
def test_training_sees_the_pixels_that_predicting_sees(preprocessing, state, photographs, monkeypatch):
    if state == "full":
        monkeypatch.setattr(cache, "MEMORY_BYTES", 50_000)
        monkeypatch.setattr(cache, "DISK_BYTES", 100_000)
    images = images_to_learn(preprocessing, photographs) if state == "for this model" else load_images(photographs)
    if state == "joined":
        images = LabelledImages.joined([images.with_classes({name: name}) for name in ("bee", "ant")])
    if state == "copied":
        images = pickle.loads(pickle.dumps(images))
    for seed, augmentation in enumerate(["none", "flip", "flip", "crop", "crop", "none"]):
        for index in range(len(images)):
            rngs = [random.Random(seed + index) if seed else None for _ in range(2)]
            expected = preprocessing.frames(images.image(index), augmentation, rngs[0])
            assert np.array_equal(images.squares(index, preprocessing, augmentation, rngs[1]), np.array(expected))


def test_a_touched_file_is_hashed_once_more_and_a_changed_one_is_named(photographs, tmp_path, calls):
    images = load_images(shutil.copytree(photographs, tmp_path / "copy"))
    os.utime(images.image(0), (1, 1))
    assert np.array_equal(images.squares(0, NEW), images.squares(0, NEW))
    assert calls["content_hash"][images.image(0)] == 2
    shutil.copy(images.image(0), images.image(1))
    (tmp_path / "copy/ant/900.jpg").unlink()
    for index in (1, 2):
        with pytest.raises(UnreadableImageError, match=r"0\.jpg has changed"):
            images.squares(index, NEW)


def test_a_listed_pipe_is_named_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "p.jpg")
    with pytest.raises(UnreadableImageError, match=r"p\.jpg: it is a pipe"):
        load_images([(tmp_path / "p.jpg", "ant")])


def test_the_digest_of_format_1_is_of_full_size_pixels(photographs):
    images = load_images(photographs)
    checksums = [zlib.crc32(Image.open(images.image(index)).tobytes()) for index in range(len(images))]
    expected = hashlib.sha256(repr((checksums, ["ant"] * 3 + ["bee"] * 3)).encode()).hexdigest()
    assert images.digest != expected
    assert images.digest_of_format_1 == expected
    assert images_to_learn(OLD, images).digest == images_to_learn(OLD, photographs).digest == expected


def test_pixels_with_one_crc_are_told_apart():
    first, second = (np.frombuffer(word, np.uint8).reshape(1, 3, 3) for word in (b"plumless!", b"buckeroo!"))
    assert zlib.crc32(first) == zlib.crc32(second)
    checksums = load_images([(first, "ant"), (second, "ant"), (Image.fromarray(first), "ant")]).checksums
    assert checksums[0] == checksums[2] != checksums[1]


def test_images_that_come_without_labels_get_none(photographs):
    images = unlabelled_images([photographs], NEW)
    assert not images.labels and not images.class_names
    assert images.where([False, True] * 3).checksums == load_images(photographs).checksums[1::2]


def test_normalising_gives_numpys_values():
    levels = np.random.default_rng(0).integers(256, size=(112, 112, 3), dtype=np.uint8)
    expected = (np.float32(levels) - np.float32(NEW.mean)) / np.float32(NEW.std)
    values = pixel_values(NEW, [levels])
    assert values.is_contiguous() and torch.equal(values[0], torch.from_numpy(expected).permute(2, 0, 1))


# The cache


def filled_cache():
    pixels = PixelCache()
    for row in range(5):
        pixels.put("squares", row, np.full((10, 10), row, np.uint8))
    return pixels


def rows_in(pixels):
    return [int(array.mean()) for row in range(5) if (array := pixels.get("squares", row)) is not None]


def test_the_cache_spills_into_a_file_without_a_name_and_stops_at_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(cache, "MEMORY_BYTES", 150)
    monkeypatch.setattr(cache, "DISK_BYTES", 450)
    pixels = filled_cache()
    assert rows_in(pixels) == [0, 1, 2, 3] and not list(tmp_path.iterdir())
    monkeypatch.setattr(shutil, "disk_usage", lambda folder, usage=shutil.disk_usage: usage(folder)._replace(free=700))
    assert rows_in(filled_cache()) == [0, 1]


def test_without_a_temporary_folder_images_are_decoded_again(photographs, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    monkeypatch.setattr(cache, "MEMORY_BYTES", 150)
    images = load_images(photographs)
    assert np.array_equal(images.squares(2, NEW), np.array(NEW.frames(images.image(2))))


def test_a_forked_process_leaves_the_cache_alone(monkeypatch):
    pixels = filled_cache()
    monkeypatch.setattr(os, "getpid", lambda: 0)
    assert rows_in(pixels) == []


# Workers


def test_the_workers_are_the_users_or_a_share_of_the_cores(monkeypatch):
    monkeypatch.setattr(batches.os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.delenv(WORKERS_VARIABLE, raising=False)
    assert worker_count() == 16
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert worker_count() == 4
    monkeypatch.setenv(WORKERS_VARIABLE, "7")
    assert worker_count() == 7


@pytest.mark.parametrize("given", ["0", "-1", "2.5", "many", "9999"])
def test_a_wrong_number_of_workers_is_named(given, photographs, monkeypatch):
    monkeypatch.setenv(WORKERS_VARIABLE, given)
    with pytest.raises(ValueError, match=f"{WORKERS_VARIABLE}, must be a whole number from 1 to 256, not '{given}'"):
        load_images(photographs)


def test_the_workers_share_one_batch(monkeypatch):
    monkeypatch.setenv(WORKERS_VARIABLE, "3")
    all_three = threading.Barrier(3, timeout=30)
    (arrivals,) = batches_in_threads(lambda _: all_three.wait(), [range(3)])
    assert sorted(arrivals) == [0, 1, 2]


def test_the_workers_run_only_a_little_ahead(monkeypatch):
    monkeypatch.setenv(WORKERS_VARIABLE, "2")
    items = iter(range(1000))
    assert next(in_threads(str, items)) == "0" and next(items) < 20
    assert list(batches_in_threads(str, [[], [1, 2], []] * 9)) == [[], ["1", "2"], []] * 9
