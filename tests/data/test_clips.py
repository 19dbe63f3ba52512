"""Video clips, which the tests encode themselves."""

import json
import random
import struct
import sys
import zipfile

import av
import numpy as np
import pytest
import torch
from datasets import Dataset, Video
from PIL import Image
from torch.testing import assert_close

from continual_prompts import load_images
from continual_prompts.cli import main
from continual_prompts.data.images import clips
from continual_prompts.data.images.clips import load_clip
from continual_prompts.data.images.inputs import UnreadableImageError
from continual_prompts.data.images.pictures import load_frames

from .. import tiny
from ..tiny import TASKS, trainer_for

VARIANTS = tiny.variants()
CODECS = {".mp4": "h264", ".mov": "mjpeg", ".avi": "mpeg4", ".mkv": "h264", ".webm": "libvpx", ".mpg": "mpeg2video"}
STEP = 8  # grey levels from one numbered frame to the next


def write_clip(path, frames, rate=25, sound_seconds=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        codec = CODECS[path.suffix.lower()]
        stream = container.add_stream(codec, rate, width=frames[0].width, height=frames[0].height)
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if sound_seconds:
            sound = container.add_stream("pcm_s16le", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound_seconds), np.int16), layout="mono")
            silence.sample_rate = 8000
            container.mux(sound.encode(silence))
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            container.mux(stream.encode(frame))
    return path


def damaged_at_its_end(path):
    with av.open(path) as container:
        start, size = [(packet.pos, packet.size) for packet in container.demux() if packet.size][-1]
    content = path.read_bytes()
    path.write_bytes(content[:start] + bytes(size) + content[start + size :])
    return path


def numbered(count):
    """Noisy frames whose mean grey level tells their number."""
    noise = np.random.default_rng(0).integers(-8, 9, (count, 64, 64, 3))
    return [Image.fromarray((pixels + STEP * (1 + number)).astype(np.uint8)) for number, pixels in enumerate(noise)]


def numbers(frames):
    return [round(np.mean(frame) / STEP) - 1 for frame in frames]


def write_folder(root, names, seed=0):
    for name in names:
        for index in range(4):
            write_clip(root / name / f"{index}.avi", tiny.pictures(name, 4 + index, 10 * seed + index))
    return root


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("clips")
    tasks = [write_folder(root / f"task-{index}", names) for index, names in enumerate(TASKS[:2])]
    return *tasks, write_folder(root / "held-out", TASKS[0] + TASKS[1], seed=1)


# Reading


@pytest.mark.parametrize("suffix", CODECS)
@pytest.mark.parametrize(("count", "middles"), [(1, [0, 0, 0]), (2, [0, 1, 1]), (3, [0, 1, 2]), (27, [4, 13, 22])])
def test_each_third_gives_its_middle_frame(suffix, count, middles, tmp_path):
    assert numbers(load_frames(write_clip(tmp_path / f"clip{suffix.upper()}", numbered(count)))) == middles


def test_training_draws_any_frame_of_each_third(tmp_path):
    path = write_clip(tmp_path / "clip.mp4", numbered(9))
    draws = [numbers(load_clip(path, random.Random(seed))) for seed in range(20)]
    assert [set(third) for third in zip(*draws, strict=True)] == [{0, 1, 2}, {3, 4, 5}, {6, 7, 8}]


def frames_in_order(path, places):
    """As decoding the whole clip gives them."""
    with av.open(path) as container:
        count = sum(packet.size > 0 and not packet.is_discard for packet in container.demux(video=0))
    with av.open(path) as container:
        frames = [frame.to_image() for frame in container.decode(video=0)]
    indices = [int((segment + place) / 3 * count) for segment, place in enumerate(places)]
    return [frames[min(index, len(frames) - 1)] for index in indices]


def write_long_clip(path, codec, options):
    ramp = np.add.outer(np.arange(32), np.arange(300))[..., None] * [3, 5, 7] % 256
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, {"g": "12", **options}, width=32, height=32)
        for start in range(150):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.uint8(ramp[:, start : start + 32]))))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("name", "codec", "options", "seeks"),
    [
        ("a.mp4", "h264", {}, True),
        ("a.mkv", "h264", {"x264-params": "open-gop=1:b-adapt=0"}, True),
        ("a.webm", "libvpx", {}, True),
        ("a.avi", "mpeg4", {}, True),
        ("cut.mts", "mpeg2video", {"bf": "2"}, True),
        ("a.avi", "h264", {"x264-params": "b-adapt=0"}, False),  # AVI does not say when a frame is shown
    ],
)
def test_seeking_finds_the_frames_that_decoding_in_order_does(name, codec, options, seeks, tmp_path, monkeypatch):
    path = write_long_clip(tmp_path / name, codec, options)
    if name.startswith("cut"):
        path.write_bytes(path.read_bytes()[188 * 10 :])
    if seeks:
        monkeypatch.delattr(clips, "_in_order")
    assert load_clip(path) == frames_in_order(path, [0.5] * 3)
    for seed in range(8):
        twin = random.Random(seed)
        assert load_clip(path, random.Random(seed)) == frames_in_order(path, [twin.random() for _ in range(3)])


def test_damage_that_the_check_did_not_see_does_not_stop_training(tmp_path, monkeypatch):
    monkeypatch.setattr(clips, "SHORT_FRAMES", 1)
    path = damaged_at_its_end(write_clip(tmp_path / "late.mov", numbered(9)))
    assert {numbers(load_clip(path, random.Random(seed)))[2] for seed in range(20)} == {6, 7}


def test_a_cached_clip_still_gives_random_frames(tmp_path):
    write_clip(tmp_path / "ant/clip.mp4", numbered(9))
    images, preprocessing = load_images(tmp_path), tiny.first_task_model().preprocessing
    assert numbers(images.squares(0, preprocessing)) == [1, 4, 7]
    assert {numbers(images.squares(0, preprocessing, "flip", random.Random(seed)))[0] for seed in range(9)} == {0, 1, 2}
    assert numbers(images.squares(0, preprocessing)) == [1, 4, 7]


@pytest.mark.parametrize("suffix", [".mp4", ".avi", ".webm"])
def test_a_clip_is_known_by_its_bytes(suffix, tmp_path):
    assert numbers(load_frames(write_clip(tmp_path / f"clip{suffix}", numbered(9)).read_bytes())) == [1, 4, 7]


def test_all_frames_are_augmented_alike(tmp_path):
    path, preprocessing = (
        write_clip(tmp_path / "still.mov", tiny.pictures("ant", 1)),
        tiny.first_task_model().preprocessing,
    )
    draws = [preprocessing.frames(path, "crop", random.Random(seed)) for seed in range(6)]
    assert [len({frame.tobytes() for frame in frames}) for frames in draws] == [1] * 6
    assert len({frames[0].tobytes() for frames in draws}) == 6


def test_a_phones_turn_is_applied(tmp_path):
    stored = np.zeros((32, 64, 3), np.uint8)
    stored[:, :32] = 255
    path = write_clip(tmp_path / "clip.mp4", [Image.fromarray(stored)])
    content = bytearray(path.read_bytes())
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, 0, 2**16, 0, -(2**16), 0)  # its matrix, clockwise
    path.write_bytes(content)
    frame = load_clip(path)[0]
    assert np.array_equal(np.asarray(frame) > 127, np.rot90(stored, -1) > 127)


@pytest.mark.parametrize("suffix", [".avi", ".mkv"])
def test_sound_may_outlast_the_picture(suffix, tmp_path):
    assert numbers(load_clip(write_clip(tmp_path / f"clip{suffix}", numbered(3), sound_seconds=3))) == [0, 1, 2]


@pytest.mark.parametrize("kind", ["path", "bytes", "named bytes", "archive"])
@pytest.mark.parametrize("typed", [False, True])
def test_data_sets_hold_clips(kind, typed, tmp_path):
    path = write_clip(tmp_path / "clip.mp4", numbered(9))
    with zipfile.ZipFile(tmp_path / "clips.zip", "w") as archive:
        archive.write(path, path.name)
    column, cell = {
        "path": ("file", str(path)),
        "bytes": ("video", path.read_bytes()),
        "named bytes": ("file", {"bytes": path.read_bytes(), "path": path.name}),
        "archive": ("file", f"zip://{path.name}::{archive.filename}"),
    }[kind]
    data = Dataset.from_dict({column: [cell], "label": ["ant"]})
    images = load_images(data.cast_column(column, Video()) if typed else data)
    assert numbers(load_frames(images.image(0))) == [1, 4, 7]


# Refusing


@pytest.mark.parametrize("suffix", [".mp4", ".avi", ".mkv", ".webm"])
def test_a_clip_that_is_cut_short_is_named(suffix, tmp_path):
    path = write_clip(tmp_path / f"cut{suffix}", numbered(27), rate=5)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(UnreadableImageError, match=f"cut{suffix}: it is (cut short|damaged)"):
        load_clip(path)


def test_damage_after_the_last_middle_frame_is_found_before_training(tmp_path):
    damaged_at_its_end(write_clip(tmp_path / "ant/late.mov", numbered(27)))
    with pytest.raises(UnreadableImageError, match=r"late\.mov"):
        load_images(tmp_path)


@pytest.mark.parametrize("content", [b"", b"no clip" * 99, b"ffconcat version 1.0\nfile other.mp4\n"])
def test_what_is_no_clip_is_named(content, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clip(tmp_path / "other.mp4", numbered(3))  # which the playlist must not open
    (tmp_path / "clip.mp4").write_bytes(content)
    with pytest.raises(UnreadableImageError, match=r"clip\.mp4: it is damaged, or not a clip"):
        load_frames("clip.mp4")


def test_an_unknown_codec_is_named(tmp_path):
    path = write_clip(tmp_path / "clip.avi", numbered(3))
    path.write_bytes(path.read_bytes().replace(b"FMP4", b"QQQQ"))
    with pytest.raises(UnreadableImageError, match="no video in a supported codec"):
        load_clip(path)


def test_a_clip_may_be_too_long(tmp_path, monkeypatch):
    monkeypatch.setattr(clips, "MAX_FRAMES", 2)
    with pytest.raises(UnreadableImageError, match="limit of 2 frames"):
        load_clip(write_clip(tmp_path / "clip.avi", numbered(3)))


@pytest.mark.parametrize(("limit", "pixels"), [("MAX_FRAME_PIXELS", 1000), ("MAX_DECODED_PIXELS", 2000)])
@pytest.mark.parametrize("name", ["a.mp4", "a.avi"])
def test_a_clip_may_cost_too_much(name, limit, pixels, tmp_path, monkeypatch):
    path = write_long_clip(tmp_path / name, "h264", {})
    monkeypatch.setattr(clips, limit, pixels)
    with pytest.raises(UnreadableImageError, match=f"limit of {pixels:,} pixels"):
        load_clip(path)


def test_a_title_that_is_no_utf_8_does_no_harm(tmp_path):
    path = write_clip(tmp_path / "clip.avi", numbered(3))
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"L\xe4vf"))
    assert numbers(load_clip(path)) == [0, 1, 2]


def test_the_missing_extra_is_named(folders, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(UnreadableImageError, match=r"0\.avi: clips need av\. Install this package's \[video\] extra"):
        load_images(folders[0])


# Learning


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_method_takes_clips_and_images_in_any_mixture(variant, folders):
    method, settings = VARIANTS[variant]
    model = tiny.make_model(method, **settings, second_pass_threshold=1)
    for folder in folders[:2]:
        trainer_for(model, epochs=1).train_task(folder)
    mixture = [folders[2] / "ant/0.avi", tiny.probe_images()[1], folders[2] / "dog/3.avi", tiny.probe_images()[-1]]
    with torch.no_grad():
        alone = torch.cat([model(model.preprocess([one])).logits for one in mixture])
        assert_close(model(model.preprocess(mixture)).logits, alone, atol=1e-4, rtol=1e-4)


def test_a_clips_feature_is_the_mean_of_its_frames(tmp_path):
    model, path = tiny.make_model("simplecil"), write_clip(tmp_path / "clip.mp4", tiny.probe_images())
    of_frames = model.method.encode(model.preprocess(load_clip(path)))
    assert_close(model.method.encode(model.preprocess([path])), of_frames.mean(dim=0, keepdim=True))


def test_learning_evaluating_and_predicting(folders):
    trainer = trainer_for(tiny.first_task_model())
    assert [trainer.train_task(folder).images for folder in folders[:2]] == [12, 8]
    assert trainer.evaluate(folders[2]).accuracy == 1
    assert trainer.model.predict([str(folders[2] / "eel/0.avi")])[0][0]["label"] == "eel"


def test_the_commands_take_clips_beside_images(tmp_path, monkeypatch, capsys, base_folders):
    def run(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    write_folder(tiny.write_folder(tmp_path / "data", TASKS[0], count=2), TASKS[0], seed=1)
    (tmp_path / "data/ant/broken.mp4").write_bytes(b"no clip")
    learn = f"learn model data --base {base_folders['vit']} --epochs 1"
    assert "broken.mp4" in run(learn, status=1).err
    assert "from 18 images" in run(f"{learn} --skip-unreadable").out
    report = json.loads(run("evaluate model data --skip-unreadable --format json").out)
    assert (report["accuracy"], report["images"] + report["repeated_images"]) == (1, 18)  # a codec may blur some alike
    output = run("predict model data --format json", status=1)
    answers = {result["file"]: result["predictions"][0]["label"] for result in json.loads(output.out)}
    assert "broken.mp4" in output.err and len(answers) == 18
    assert all(file.split("/")[1] == label for file, label in answers.items())
