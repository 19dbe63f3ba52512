import base64
import io
import struct

import numpy as np
import pillow_heif
import pytest
import torch
import transformers
from PIL import Image, ImageOps
from torch.testing import assert_close

from continual_prompts import RainbowPromptConfig
from continual_prompts.data import passes
from continual_prompts.data.images import pictures as images
from continual_prompts.data.images.inputs import EncodedImage, UnreadableImageError
from continual_prompts.data.images.pictures import FULL_SIZE, load_image
from continual_prompts.data.images.preprocessing import Preprocessing

from .. import tiny

PICTURE = Image.fromarray(np.uint8([[[200, 30, 30], [30, 200, 30], [30, 30, 200]], [[0] * 3, [120] * 3, [255] * 3]]))
PICTURE = PICTURE.resize((96, 64), Image.Resampling.NEAREST)


def difference(image, expected):
    assert image.mode == "RGB" and image.size == expected.size
    return np.abs(np.int32(image) - np.int32(expected.convert("RGB"))).mean()


def saved(image, name, **options):
    file = io.BytesIO()
    image.save(file, Image.registered_extensions()[name[name.index(".") :].lower()], **options)
    return EncodedImage(name, file.getvalue())


@pytest.mark.parametrize(
    "case",
    [
        "RGB a.JPG",
        "CMYK a.jpg",
        "CMYK a.tif",
        "RGB a.webp",
        "RGBA a.TIFF",
        "P a.gif",
        "L a.bmp",
        "LA a.png",
        "RGB a.heic",
    ],
)
def test_common_formats(case):
    mode, name = case.split()
    pillow_heif.register_heif_opener()
    image = PICTURE.quantize() if mode == "P" else PICTURE.convert(mode)
    assert difference(load_image(saved(image, name)), PICTURE.convert("L") if "L" in mode else PICTURE) < 4


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_16_bit_grey_is_scaled(name):
    grey = PICTURE.convert("L")
    assert difference(load_image(saved(Image.fromarray(np.uint16(grey) * 257), name)), grey) == 0


@pytest.mark.parametrize(("orientation", "degrees"), [(1, 0), (3, 180), (6, 90), (8, 270)])
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_photos_are_turned_upright(orientation, degrees, name):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(PICTURE.rotate(degrees, expand=True), name, exif=exif)
    assert difference(load_image(file), PICTURE) < 4
    assert difference(load_image(Image.open(io.BytesIO(file.content))), PICTURE) < 4


def test_transparency_becomes_white():
    assert load_image(np.uint8([[[9, 9, 9, 0], [0, 0, 0, 255]]])).tobytes() == bytes([255] * 3 + [0] * 3)


@pytest.mark.parametrize("case", ["RGBA a.png", "LA a.png", "P a.png", "RGBA a.tif", "RGBA a.webp"])
@pytest.mark.parametrize(("ink", "ground"), [(255, 0), (235, 0), (128, 255), (0, 255)])
def test_ink_of_any_shade_stands_out_from_a_transparent_ground(case, ink, ground):
    mode, name = case.split()
    stroke = np.eye(32, dtype=bool)
    drawing = Image.fromarray(np.uint8(np.where(stroke[..., None], [ink] * 3 + [255], [255, 255, 255, 0])))
    file = saved(drawing.quantize() if mode == "P" else drawing.convert(mode), name, lossless=True)
    assert np.array_equal(load_image(file).getchannel(0), np.where(stroke, ink, ground))
    assert np.array_equal(load_image(file, FULL_SIZE).getchannel(0), np.where(stroke, ink, 255))


def test_translucent_pixels_are_blended_as_pillow_does():
    level, alpha = np.meshgrid(np.arange(256), np.arange(256))
    image = Image.fromarray(np.uint8(np.stack([level, level, 255 - level, alpha], axis=-1)))
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    assert difference(load_image(saved(image, "a.png")), expected) == 0


@pytest.mark.parametrize(
    ("processor", "settings"),
    [
        ("MobileViT", {"size": {"shortest_edge": 288}}),
        ("EfficientNet", {}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "do_center_crop": True}),
        ("Levit", {}),
        ("PoolFormer", {}),
        ("Perceiver", {}),
        ("DeiT", {}),
    ],
)
def test_an_unusual_processor_gives_its_own_pixels(processor, settings):
    processor = getattr(transformers, f"{processor}ImageProcessorPil")(**settings)
    image = tiny.pictures("heron", 1)[0].resize((400, 600))
    expected = processor(image, return_tensors="pt").pixel_values
    assert_close(pixel_values(image, processor), expected, atol=0.02 * float(expected.max() - expected.min()), rtol=0)


@pytest.mark.parametrize(("processor", "reason"), [("Siglip2", "cuts images into patches"), ("MobileViT", "pads")])
def test_a_processor_that_we_cannot_follow_is_refused(processor, reason):
    with pytest.raises(ValueError, match=f"{processor}ImageProcessorPil {reason}"):
        pixel_values(PICTURE, getattr(transformers, f"{processor}ImageProcessorPil")())


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.gif", "a.webp", "a.tif", "a.bmp", "a.ppm", "a.avif", "a.heic"])
def test_base64_and_data_uris_are_decoded(name):
    content = saved(PICTURE, name).content
    plain, wrapped = base64.b64encode(content).decode(), base64.encodebytes(content).decode()
    for text in (
        plain,
        wrapped,
        base64.urlsafe_b64encode(content).decode().rstrip("="),
        f"data:image/x;base64,{plain}",
    ):
        assert load_image(text) == load_image(content)


@pytest.mark.parametrize("start", ["", "iVBO", "iVBOR", "data:image/png;base64,", "data:image/svg+xml,<"])
def test_long_text_that_is_no_image_gets_a_short_message(start):
    with pytest.raises(UnreadableImageError) as refusal:
        load_image(start + "abcd" * 2000)
    assert len(str(refusal.value)) < 200


def test_a_file_wins_over_base64_and_a_missing_one_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PICTURE.save(name := "AAA" * 20, "PNG")
    assert difference(load_image(name), PICTURE) == 0
    with pytest.raises(UnreadableImageError, match="AAA/heron: No such file"):
        load_image("AAA/heron")


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.gif"])
def test_a_closed_pil_image_is_named(name, tmp_path):
    PICTURE.save(tmp_path / name)
    with Image.open(tmp_path / name) as closed, Image.open(tmp_path / name) as read:
        read.load()
    assert difference(load_image(read), PICTURE) < 4
    with pytest.raises(UnreadableImageError, match=f"{name}: it was closed"):
        load_image(closed)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "not an image"),
        (saved(PICTURE, "a.jpg").content[:-20], "truncated"),
        (saved(PICTURE.convert("F"), "a.tif").content, "floating point"),
        (saved(PICTURE.convert("I"), "a.tif").content, "32-bit"),
        (b"P5 9000 9000 255 ", "limit of 80,000,000 pixels"),  # a header alone, so nothing can have been decoded
        (b"P5 90000 90000 255 ", "limit of 80,000,000 pixels"),
        (b"P5 1 70000000 255 ", "longer than the limit of 1,000,000 pixels"),
        (b"P2 7000 7000 255 ", "limit of 40,000,000 pixels"),
    ],
)
def test_unreadable_images_are_named_with_the_cause(content, reason):
    with pytest.raises(UnreadableImageError, match=f"heron.jpg: .*{reason}"):
        load_image(EncodedImage("heron.jpg", content))


def test_heic_without_the_extra_says_so(monkeypatch):
    monkeypatch.setattr(images, "_FORMATS", ["PNG"])
    with pytest.raises(UnreadableImageError, match=r"\[heic\] extra"):
        load_image(saved(PICTURE, "a.heic"))


def test_paths_pil_images_and_arrays_agree(tmp_path):
    PICTURE.save(path := tmp_path / "a.png")
    model = tiny.make_model("simplecil")
    values = model.preprocess([path, str(path), PICTURE, np.array(PICTURE)])
    assert values.dtype == torch.float32 and (values == values[0]).all()
    with pytest.raises(ValueError, match="must be uint8"):
        model.preprocess([np.array(PICTURE) / 255])
    with pytest.raises(ValueError, match=r"not \[3, 64, 96\]"):
        model.preprocess([np.array(PICTURE).transpose(2, 0, 1)])


def pixel_values(image, processor, image_size=None, center_crop=True):
    steps = Preprocessing.from_processor(processor, image_size, center_crop)
    return passes.pixel_values(steps, [image])


DINO = transformers.BitImageProcessorPil(size={"shortest_edge": 256}, crop_size={"height": 224, "width": 224})


@pytest.mark.parametrize(
    "processor",
    [DINO, transformers.CLIPImageProcessorPil(), transformers.ViTImageProcessorPil(do_normalize=False)],
    ids=["dinov2", "clip", "vit"],
)
@pytest.mark.parametrize("size", [(640, 427), (301, 500), (256, 256)])
def test_preprocessing_is_the_processors(processor, size):
    image = tiny.pictures("heron", 1)[0].resize(size)
    assert_close(pixel_values(image, processor), processor(image, return_tensors="pt").pixel_values, atol=0.04, rtol=0)


def test_small_images_and_center_crop_false_keep_the_whole_frame():
    small, large = PICTURE.resize((32, 32)), PICTURE.resize((600, 400))
    for image, center_crop in [(small, True), (large, False)]:
        expected = DINO(image, size={"height": 112, "width": 112}, do_center_crop=False, return_tensors="pt")
        assert_close(pixel_values(image, DINO, 112, center_crop), expected.pixel_values)


@pytest.mark.parametrize(
    ("size", "box"),
    [
        ((512, 256), (0, 16, 512, 240)),
        ((256, 342), (16, 0, 240, 342)),
        ((272, 256), (8, 16, 264, 240)),
        ((256, 256), (16, 16, 240, 240)),
    ],
)
def test_by_default_only_the_margin_is_cut_and_a_long_edge_stays_whole(size, box):
    image = tiny.pictures("heron", 1)[0].resize(size)
    (frame,) = Preprocessing.from_processor(DINO, 112, RainbowPromptConfig().center_crop).frames(image)
    assert frame.tobytes() == image.resize((112, 112), Image.Resampling.BICUBIC, box).tobytes()


def test_a_sliver_of_an_image_is_not_blown_up():
    assert pixel_values(Image.new("RGB", (1, 1_000_000)), DINO).shape == (1, 3, 224, 224)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_survives_a_mistyped_tag(orientation):
    def exif(*tags):  # each is (id, type, count, value)
        return (
            b"Exif\0\0II*\0"
            + struct.pack("<IH", 8, len(tags))
            + b"".join(struct.pack("<HHII", *tag) for tag in tags)
            + bytes(4)
        )

    turn, resolution_as_text = (0x0112, 3, 1, orientation), (0x011A, 2, 3, 0x3237)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(PICTURE, "a.jpg", exif=exif(turn)).content)))
    assert difference(load_image(saved(PICTURE, "a.jpg", exif=exif(turn, resolution_as_text))), expected) == 0
