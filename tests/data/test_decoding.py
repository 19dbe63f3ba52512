"""Camera files, deep pixels, and images that come as bytes or files."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageFile
from transformers import AutoModel

from continual_prompts import ContinualModel, SimpleCILConfig, load_images
from continual_prompts.data.images.inputs import EncodedImage, UnreadableImageError
from continual_prompts.data.images.pictures import FULL_SIZE, USUAL, load_image
from continual_prompts.data.images.preprocessing import Preprocessing

from .. import tiny
from .test_images import DINO, PICTURE, difference, saved

FORMAT_1 = Path(__file__).parents[1] / "format_1"
RAMP = np.tile(np.arange(256), (16, 1))


def photograph(size):
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)).resize(size)


def display_p3():
    """sRGB's profile with Apple's primaries, since the two share their white and their curve."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {
        b"rXYZ": (0.51512, 0.24120, -0.00105),
        b"gXYZ": (0.29198, 0.69225, 0.04189),
        b"bXYZ": (0.15710, 0.06657, 0.78407),
    }
    for tag, xyz in primaries.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


def in_display_p3(colour):
    to_p3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
    linear = ((np.array(colour) / 255 + 0.055) / 1.055) ** 2.4
    return tuple(round(level) for level in 255 * (1.055 * (to_p3 @ linear) ** (1 / 2.4) - 0.055))


def tiff(width, height, bits, data, samples=1, order="<", deflated=False, more_tags=None):
    data = zlib.compress(data) if deflated else data
    tags = {256: width, 257: height, 258: bits, 259: 8 if deflated else 1, 262: 1 if samples == 1 else 2}
    tags |= {273: 8, 277: samples, 278: height, 279: len(data)} | (more_tags or {})
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    return header + data + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def colour_png(levels):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", levels.shape[1], levels.shape[0], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def jpeg_that_claims(width, height, progressive=False, mode="L"):
    """Grey, and with the data of a small picture: the decoder fills in the rest."""
    content = bytearray(saved(Image.new(mode, (16, 16), "grey"), "a.jpg", progressive=progressive).content)
    struct.pack_into(">HH", content, content.index(b"\xff\xc2" if progressive else b"\xff\xc0") + 5, height, width)
    return bytes(content)


def write_thermal(root, count=4):
    """Stripes, in a few of the counts that 16 bits can hold."""
    stripes = np.tile(np.arange(16) // 2 % 2, (16, 1))
    noise = np.random.default_rng(0).integers(21, size=(count, 16, 16))
    for name, pattern in {"down": stripes, "across": stripes.T}.items():
        (root / name).mkdir(parents=True)
        for index, levels in enumerate(29_300 + 100 * pattern + noise):
            Image.fromarray(np.uint16(levels)).save(root / name / f"{index}.tif")
    return root


# Camera files


@pytest.mark.parametrize(("name", "size"), [("a.jpg", (480, 360)), ("a.bmp", (960, 720))])
def test_a_large_picture_is_reduced_and_looks_the_same(name, size):
    file = saved(photograph((1920, 1440)), name, quality=95)
    assert load_image(file).size == size
    (frame,) = Preprocessing.from_processor(DINO, None, False).frames(file)
    assert difference(frame, Image.open(io.BytesIO(file.content)).resize((224, 224), Image.Resampling.BICUBIC)) < 0.75


def test_large_inputs_and_random_crops_get_more_pixels():
    file = saved(photograph((1920, 1440)), "a.jpg")
    assert load_image(file, Preprocessing.from_processor(DINO, 448, None).decoding()).size == (960, 720)
    assert load_image(file, Preprocessing.from_processor(DINO, 224, None).decoding("crop")).size == (960, 720)


def test_200_megapixels_are_read_and_more_are_refused():
    assert load_image(jpeg_that_claims(16320, 12240)).size == (1020, 765)
    with pytest.raises(UnreadableImageError, match="limit of 250,000,000 pixels"):
        load_image(jpeg_that_claims(20000, 15000))
    with pytest.raises(UnreadableImageError, match="limit of 80,000,000 pixels"):
        load_image(jpeg_that_claims(12000, 9000), FULL_SIZE)


def test_what_costs_more_than_its_pixels_say_is_refused_undecoded(monkeypatch):
    colour = jpeg_that_claims(15800, 15800, mode="RGB")
    start = colour.index(b"\xff\xda")
    by_channel = colour[:start] + b"\xff\xda\0\x08\x01\x01\0\0\x3f\0" + colour[start + 14 :]
    small = jpeg_that_claims(64, 64, progressive=True)
    last_scan = small[small.rindex(b"\xff\xda") : -2]
    assert load_image(small + last_scan * 200).size == (64, 64)  # as the video after a motion photograph may hold
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    for content, limit in [
        (jpeg_that_claims(15800, 15800, progressive=True), "80,000,000 pixels"),
        (by_channel, "80,000,000 pixels"),
        (small[:-2] + b"\xff\xfe\0\4\xff\xd9" + last_scan * 200 + small[-2:], "100 scans"),
        (tiff(16, 16, 8, bytes(256), deflated=True, more_tags={322: 32768, 323: 32768}), "80,000,000 pixels"),
    ]:
        with pytest.raises(UnreadableImageError, match=f"limit of {limit}"):
            load_image(content)


@pytest.mark.parametrize("kind", [None, 0, 2], ids=["not declared", "unspecified", "called alpha"])
@pytest.mark.parametrize("bits", [8, 16])
def test_an_infrared_band_is_no_alpha(kind, bits):
    bands = np.dstack([COLOURS, RAMP[:, ::-1]]) * (257 if bits == 16 else 1)
    tags = {} if kind is None else {338: kind}
    file = tiff(256, 16, bits, bands.astype(f"<u{bits // 8}").tobytes(), 4, more_tags=tags)
    assert np.array_equal(load_image(file), COLOURS)
    assert np.array_equal(load_image(file, FULL_SIZE), COLOURS) == (kind == 0)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp", "a.heic"])
def test_display_p3_reads_as_its_srgb_twin(name):
    stored = Image.new("RGB", (32, 32), in_display_p3((30, 200, 30)))
    file = saved(stored, name, icc_profile=display_p3(), quality=100)
    twin = Image.new("RGB", (32, 32), (30, 200, 30))
    assert difference(load_image(file), twin) < 4
    assert difference(load_image(Image.open(io.BytesIO(file.content))), twin) < 4
    assert difference(load_image(file, FULL_SIZE), stored) < 2


def test_a_profile_that_is_srgb_damaged_or_misplaced_changes_nothing():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for image, profile in [(PICTURE, srgb), (PICTURE, display_p3()[:200]), (PICTURE.convert("L"), display_p3())]:
        assert difference(load_image(saved(image, "a.png", icc_profile=profile)), image) == 0


def test_a_decoded_picture_is_not_turned_or_converted_again():
    exif = Image.Exif()
    exif[0x0112] = 6
    once = load_image(saved(PICTURE, "a.jpg", exif=exif, icc_profile=display_p3()))
    assert difference(load_image(once), once) == 0


def test_stereo_and_hif_files_are_found_and_read(tmp_path):
    (tmp_path / "ant").mkdir()
    PICTURE.save(tmp_path / "ant/a.MPO", save_all=True, append_images=[PICTURE.rotate(180)])
    PICTURE.save(tmp_path / "ant/b.HIF", "HEIF")
    images = load_images(tmp_path)
    assert [difference(images.frames(index)[0], PICTURE) < 4 for index in range(len(images))] == [True, True]


def test_a_format_1_model_reads_files_as_it_did():
    model = ContinualModel.from_pretrained(AutoModel.from_pretrained(FORMAT_1 / "base"), FORMAT_1 / "simplecil")
    file = saved(photograph((1280, 1280)), "a.jpg", icc_profile=display_p3())
    expected = Image.open(io.BytesIO(file.content)).resize((tiny.SIZE, tiny.SIZE), Image.Resampling.BICUBIC)
    assert difference(model.preprocessing.frames(file)[0], expected) == 0


# Deep pixels


def test_a_12_bit_tiff_is_scaled_by_its_depth():
    levels = np.round(RAMP * 4095 / 255).astype(int)
    packed = bytes.fromhex("".join(f"{level:03x}" for level in levels.flat))
    file = tiff(256, 16, 12, packed)
    assert np.array_equal(load_image(file).getchannel(0), RAMP)
    assert np.max(load_image(file, FULL_SIZE)) == 16


COLOURS = np.stack([RAMP, 255 - RAMP, RAMP // 2], axis=-1)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (saved(Image.fromarray(np.uint16(1000 + 4 * RAMP)), "a.png"), RAMP),
        (saved(Image.fromarray(np.float32(1000 + 4 * RAMP)), "a.tif"), RAMP),
        (saved(Image.fromarray(np.int32(8 * RAMP)), "a.tif"), (2 * RAMP - 250).clip(0, 255)),
        (saved(Image.fromarray(np.uint8(RAMP)), "a.png"), RAMP),
        (np.uint16(1000 + 4 * RAMP), RAMP),
        (colour_png(1000 + 4 * COLOURS), COLOURS),
        (tiff(256, 16, 16, (1000 + 4 * COLOURS).astype("<u2").tobytes(), 3), COLOURS),
        (tiff(256, 16, 16, (1000 + 4 * COLOURS).astype(">u2").tobytes(), 3, ">", deflated=True), COLOURS),
    ],
    ids=["16 bits", "float", "clipped", "8 bits", "array", "colour PNG", "colour TIFF", "deflated colour TIFF"],
)
def test_pixel_range_gives_black_and_white(source, expected):
    picture = load_image(source, USUAL._replace(pixel_range=(1000, 2020)))
    assert difference(picture, Image.fromarray(np.uint8(expected))) == 0


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (saved(Image.fromarray(np.uint16(16 * RAMP)), "a.png").content, "[0, 4080]"),
        (saved(Image.fromarray(np.uint16(29_300 + RAMP)), "a.png").content, "[29300, 29555]"),
        (colour_png(16 * COLOURS), "[0, 4080]"),
        (saved(Image.fromarray(np.uint16(200 * RAMP)), "a.png").content, None),
        (saved(Image.fromarray(np.uint8(RAMP // 64)), "a.png").content, None),
    ],
    ids=["dark", "flat", "dark colour", "bright", "dark in 8 bits"],
)
def test_deep_pictures_that_come_out_blank_get_one_warning(content, advice, caplog):
    tiny.make_model("simplecil").preprocess([EncodedImage("cell.png", content)] * 3)
    assert len(caplog.messages) == bool(advice)
    assert all("16-bit picture cell.png" in text and f"pixel_range = {advice}" in text for text in caplog.messages)


@pytest.mark.parametrize("is_loaded_first", [False, True])
def test_a_thermal_camera_is_learned_with_the_range_that_the_warning_gives(is_loaded_first, tmp_path, caplog):
    folder = write_thermal(tmp_path / "thermal")
    images = load_images(folder)
    assert "as do 7 more" in caplog.text and "pixel_range = [29300, 29420]" in caplog.text
    caplog.clear()
    model = tiny.make_model("simplecil", pixel_range=[29300, 29420])
    assert tiny.trainer_for(model).train_task(images if is_loaded_first else folder).images == 8
    model.save_pretrained(tmp_path / "model")
    reloaded = ContinualModel.from_pretrained(tiny.make_base("vit"), tmp_path / "model")
    assert tiny.trainer_for(reloaded).evaluate(images).accuracy == 1
    assert "pixel_range" not in caplog.text


def deep_pairs(label, *scales):
    return [(saved(Image.fromarray(np.uint16(scale * RAMP)), "a.png").content, label) for scale in scales]


@pytest.mark.parametrize("is_loaded_first", [False, True])
def test_a_class_that_comes_out_blank_is_not_learned(is_loaded_first, tmp_path):
    model = tiny.make_model("simplecil")
    beside_8_bits = deep_pairs("cell", 15, 16) + [(picture, "ant") for picture in tiny.pictures("ant")]
    for data, levels in [(write_thermal(tmp_path), "29300, 29420"), (beside_8_bits, "0, 4080")]:
        with pytest.raises(ValueError, match=rf"learned from blank pictures.*pixel_range = \[{levels}\]"):
            tiny.trainer_for(model).train_task(load_images(data) if is_loaded_first else data)
    assert not model.class_names


def test_dark_frames_among_proper_ones_are_learned_corrected_and_evaluated():
    trainer = tiny.trainer_for(tiny.make_model("simplecil", classifier="gaussian"))
    assert trainer.train_task(deep_pairs("cell", 5, 200, 250) + deep_pairs("dust", 6, 100, 120)).images == 6
    trainer.model.add_examples(deep_pairs("cell", 7))
    assert trainer.evaluate(deep_pairs("cell", 8, 9)).images == 2


def test_white_ink_may_be_16_bits_deep():
    file = saved(Image.fromarray(np.uint16(65535 * np.eye(8))), "a.png", transparency=0)
    assert np.array_equal(load_image(file).getchannel(0), 255 * np.eye(8))
    assert np.min(load_image(file, FULL_SIZE)) == 255


@pytest.mark.parametrize("levels", [(5,), (9, 9), (4095, 0), (0, 1, 2), (0, float("inf")), "0-4095"])
def test_a_wrong_pixel_range_is_refused(levels):
    with pytest.raises(ValueError, match="pixel_range must be"):
        SimpleCILConfig(pixel_range=levels)


# Bytes and files


class Download(io.RawIOBase):
    def __init__(self, content):
        self.readinto = io.BytesIO(content).readinto


def test_bytes_and_files_are_read_like_their_path(tmp_path):
    photograph((1280, 960)).save(path := tmp_path / "a.jpg")
    content = path.read_bytes()
    just_written = io.BytesIO()
    just_written.write(content)
    with path.open("rb") as file:
        sources = [path, content, bytearray(content), memoryview(content), file, just_written, Download(content)]
        values = tiny.make_model("simplecil").preprocess(sources * 3)
        assert file.tell() == 0
        assert len(set(load_images([(source, "ant") for source in sources]).hashes)) == 1
    assert torch.equal(values, values[:1].expand_as(values))


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    PICTURE.save(path := tmp_path / "a.png")
    with path.open() as text, pytest.raises(TypeError, match="binary mode"):
        load_image(text)
    with path.open("rb") as file:
        pass
    with pytest.raises(UnreadableImageError, match=r"a\.png: .*closed file"):
        load_image(file)
    with pytest.raises(UnreadableImageError, match="the given bytes: it is not an image"):
        load_image(b"\xff\xd8\xff<html>")
