"""Files like a camera's, for timing: 12-megapixel JPEGs, small copies of them, and a long clip."""

from fractions import Fraction
from itertools import chain, islice, zip_longest

import numpy as np
from datasets import Dataset
from PIL import Image, ImageChops

from continual_prompts.data.batches import in_threads

CLASSES = 10
LARGE = (4032, 3024)
SMALL = (341, 256)
GRAIN = 4  # levels; with it a photograph takes 3 to 4 MB, as a phone's does
CLIP_SIZE = (1280, 720)
CLIP_RATE = 30
SCENE_SECONDS = 2  # from one key frame to the next


def real_pictures(parquet, count, class_names=None):
    """Pairs of a picture and its label, from as few classes as give `count`, and at least `CLASSES`."""
    dataset = Dataset.from_parquet(str(parquet))
    if class_names:  # all of these, and no other
        labels = np.array(dataset.features["label"].names)[dataset["label"][:]]
        rows = np.random.default_rng(0).permutation(np.flatnonzero(np.isin(labels, class_names)))
        dataset = dataset.select(rows[:count])
    rows_by_label = {}
    for row, label in enumerate(dataset["label"][:]):
        if len(rows_by_label) < CLASSES or label in rows_by_label or sum(map(len, rows_by_label.values())) < count:
            rows_by_label.setdefault(label, []).append(row)
    in_turns = (row for row in chain.from_iterable(zip_longest(*rows_by_label.values())) if row is not None)
    return [(dataset[row]["image"].convert("RGB"), dataset[row]["label"]) for row in islice(in_turns, count)]


def made_up_pictures(count):
    rng = np.random.default_rng(0)
    patterns = rng.uniform(40, 215, (CLASSES, 6, 8, 3)).repeat(16, axis=1).repeat(16, axis=2)
    noisy = (rng.normal(patterns[index % CLASSES], 20).clip(0, 255) for index in range(count))
    return [(Image.fromarray(np.uint8(pixels)), index % CLASSES) for index, pixels in enumerate(noisy)]


def write_photographs(pictures, large_folder, small_folder):
    """Each picture enlarged and given grain, and a small copy of that, both in a folder per class."""
    noise = np.random.default_rng(0).standard_normal(LARGE[::-1], np.float32)
    grain = Image.fromarray(np.uint8(128 + GRAIN * noise)).convert("RGB")

    def write(index):
        picture, label = pictures[index]
        large = ImageChops.add(picture.resize(LARGE), grain, offset=-128)
        for folder, image in {large_folder: large, small_folder: large.resize(SMALL, reducing_gap=2)}.items():
            path = folder / f"class-{label}" / f"{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            image.save(path, quality=93)

    list(in_threads(write, range(len(pictures))))


def write_clip(path, picture, minutes):
    """H.264 at 2.5 Mbit/s. One pan over the picture is encoded, and its packets are repeated."""
    import av

    width, height = CLIP_SIZE
    length = SCENE_SECONDS * CLIP_RATE
    canvas = picture.resize((width + 4 * length, height))
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", CLIP_RATE, {"preset": "veryfast"}, width=width, height=height)
        stream.bit_rate = 2_500_000
        views = [av.VideoFrame.from_image(canvas.crop((4 * at, 0, 4 * at + width, height))) for at in range(length)]
        scene = [packet for view in [*views, None] for packet in stream.encode(view)]
        for start in range(0, round(60 * minutes * CLIP_RATE), length):
            for original in scene:
                packet = av.Packet(bytes(original))
                packet.stream = stream
                packet.time_base = Fraction(1, CLIP_RATE)
                packet.pts = start + original.pts
                packet.dts = start + original.dts
                packet.is_keyframe = original.is_keyframe
                container.mux(packet)
    return path
