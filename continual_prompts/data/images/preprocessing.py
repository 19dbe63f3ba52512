"""From an image to the square that the backbone reads. Nothing here needs torch, so a manifest opens without it."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from PIL import Image, ImageOps
from pydantic import Field

from ...utils.settings import Count, Positive, Settings
from .inputs import ImageSource
from .pictures import USUAL_EDGE, Decoding, Frames, load_frames

Augmentation = Literal["none", "flip", "zoom", "crop"]  # the last is both of the others
ZOOMING = ("zoom", "crop")
Box = tuple[float, float, float, float]

_SPARE = 1.25  # a reduced picture's edge over `resize`, so that the model's own filter has the last word
_SPARE_FOR_CROPS = 3  # the same over `size`, where a random crop may take a third of the edge
_PROBE_WIDTH = 512
_PROBE_HEIGHT = 256
_TOLERANCE = 3  # levels of 255, on average
_ADVICE = "Pass a processor= that only resizes, cuts out the centre and normalises, or choose another base model."


@dataclass(kw_only=True)
class Preprocessing(Settings):
    """An image processor's steps as plain numbers, so that a saved model does not depend on transformers' classes."""

    size: Annotated[int, Field(ge=1, le=2048, description="from 1 to 2048 pixels")]
    resize: Count  # the image's edge before its centre is cut to `size`
    keep_aspect: bool  # whether `resize` is the shorter edge, or both
    resample: Annotated[int, Field(ge=0, le=5, description="one of Pillow's filters, 0 to 5")]
    mean: tuple[float, ...]  # by channel, on the scale 0 to 255
    std: tuple[Positive, ...]
    keep_long_edge: bool = False  # whether a wide or tall image is squeezed into the square, and not cut to it
    reduced_edge: Count | None = None  # these five are the fields of `Decoding`
    colour_profiles: bool = False
    declared_depth: bool = False
    pixel_range: tuple[float, ...] | None = None
    judges_alpha: bool = False
    bgr: bool = False  # whether the base reads blue first. `mean` and `std` are in its order.
    resizes_positions: bool = False  # whether we fit the base's position embeddings to `size`, or transformers does

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, values in {"mean": self.mean, "std": self.std}.items():
            if len(values) != 3:
                raise ValueError(f"{name} must have a number for each of red, green and blue, unlike {list(values)}.")
        check_pixel_range(self.pixel_range)

    @classmethod
    def from_processor(
        cls,
        processor: Any,
        image_size: int | None,
        center_crop: bool | None,
        pixel_range: Sequence[float] | None = None,
    ) -> Self:
        steps = _steps_of(processor)
        if image_size is None and not steps.is_square:
            raise ValueError("The processor's output is not square. Set image_size.")
        size = image_size or steps.size
        crops = steps.resize is not None and center_crop is not False
        resize = max(size, round(size * (steps.resize or 0) / steps.size)) if crops else size
        return cls(
            size=size,
            resize=resize,
            keep_aspect=crops and steps.keep_aspect,
            resample=steps.resample,
            mean=_rounded(steps.mean),
            std=_rounded(steps.std),
            keep_long_edge=center_crop is None,
            reduced_edge=max(USUAL_EDGE, round(_SPARE * resize)),
            colour_profiles=True,
            declared_depth=True,
            pixel_range=None if pixel_range is None else tuple(pixel_range),
            judges_alpha=True,
            bgr=steps.bgr,
            resizes_positions=True,
        )

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for equal settings, and hashable."""
        return tuple(vars(self).values())

    def decoding(self, augmentation: Augmentation = "none") -> Decoding:
        edge = self.reduced_edge
        if edge and augmentation in ZOOMING:
            edge = max(edge, _SPARE_FOR_CROPS * self.size)
        return Decoding(edge, self.colour_profiles, self.declared_depth, self.pixel_range, self.judges_alpha)

    def frames(
        self, source: ImageSource | Frames, augmentation: Augmentation = "none", rng: random.Random | None = None
    ) -> Frames:
        """An image or a clip at the backbone's size. With `rng` it is augmented, all of a clip's frames alike."""
        frames = load_frames(source, rng, self.decoding(augmentation if rng else "none"))
        width, height = frames[0].size
        box = _random_box(width, height, rng) if rng and augmentation in ZOOMING else self._centre(width, height)
        # A clip may change its resolution midway.
        resized = (frame.resize((width, height)) if frame.size != (width, height) else frame for frame in frames)
        cut = [frame.resize((self.size, self.size), self.resample, box) for frame in resized]
        return Frames(map(ImageOps.mirror, cut) if draws_mirror(augmentation, rng) else cut)

    def _centre(self, width: int, height: int) -> Box:
        """What resizing and then cropping would keep. Resampling just this box is safe for any aspect ratio."""
        # The margin is cut only from pixels to spare: enlarging a small image just to crop it costs accuracy.
        resize = max(self.size, min(self.resize, width, height))

        def span(edge: int) -> tuple[float, float]:
            short_edge = min(width, height)
            if self.keep_long_edge and edge > short_edge:  # its margin shrinks to nothing as it outgrows the other
                margin = max(0, span(short_edge)[0] - (edge - short_edge) / 2)
                return margin, edge - margin
            resized = resize * edge // short_edge if self.keep_aspect else resize
            start = (resized - self.size) // 2
            return start * edge / resized, (start + self.size) * edge / resized

        (left, right) = span(width)
        (top, bottom) = span(height)
        return left, top, right, bottom


def draws_mirror(augmentation: Augmentation, rng: random.Random | None) -> bool:
    return rng is not None and augmentation in ("flip", "crop") and rng.random() < 0.5


def check_pixel_range(levels: Sequence[float] | None) -> None:
    if levels is not None and (len(levels) != 2 or levels[0] >= levels[1]):
        given = ", ".join(f"{level:g}" for level in levels)
        raise ValueError(f"pixel_range must be a low and a higher level, such as [0, 4095], not [{given:.80}].")


def _rounded(measured: Sequence[float]) -> tuple[float, ...]:
    """To the digits that float32 can tell, so that one processor gives the same settings on every machine."""
    return tuple(float(f"{value:.6g}") + 0 for value in measured)  # adding 0 turns -0.0 into 0.0


def _random_box(width: int, height: int, rng: random.Random) -> Box:
    """The usual random resized crop: 8% to all of the area, at an aspect ratio from 3:4 to 4:3."""
    area = rng.uniform(0.08, 1) * width * height
    aspect = (4 / 3) ** rng.uniform(-1, 1)
    crop_width = min(width, math.sqrt(area * aspect))
    crop_height = min(height, math.sqrt(area / aspect))
    left = rng.uniform(0, width - crop_width)
    top = rng.uniform(0, height - crop_height)
    return left, top, min(width, left + crop_width), min(height, top + crop_height)


class _Steps(NamedTuple):
    size: int  # the output's edge
    is_square: bool
    resize: int | None  # the edge before the centre is cut out; None if nothing is cut
    keep_aspect: bool
    resample: int
    mean: Any  # by channel of the output, on the scale 0 to 255
    std: Any
    bgr: bool = False


def _steps_of(processor: Any) -> _Steps:
    """A processor's settings mean something else in each class, so what it does is measured on probe images."""
    processor = getattr(processor, "image_processor", processor)  # CLIPProcessor holds one
    if hasattr(processor, "data_config"):
        return _timm_steps(processor.data_config)
    if not hasattr(processor, "image_mean"):
        raise ValueError(f"processor must be a transformers image processor, not {type(processor).__name__}.")
    probe = _probe()
    black, white, output = (_output(processor, picture) for picture in (probe * 0, probe * 0 + 255, probe))
    height, width, _ = output.shape
    std = 255 / (white - black).max(axis=(0, 1))
    mean = -black[0, 0] * std
    levels = output * std + mean
    # The steeper the green slope comes out, the more of the probe was kept.
    resize = round(1 / _slope(levels[..., 1].mean(axis=1)))
    keep_aspect = bool(1 / _slope(levels[..., 1].mean(axis=0)) > 1.5 * resize * width / height)
    resample = int(processor.resample or 0)
    resized_width = resize * _PROBE_WIDTH // _PROBE_HEIGHT if keep_aspect else resize * width // height
    resized = Image.fromarray(probe).resize((resized_width, resize), resample)
    left = (resized_width - width) // 2
    top = (resize - height) // 2
    ours = np.asarray(resized.crop((left, top, left + width, top + height)))
    for bgr in (False, True):
        if resize >= height and np.abs(levels[..., :: -1 if bgr else 1] - ours).mean() < _TOLERANCE:
            cut_from = resize if keep_aspect or resize > height else None
            return _Steps(height, height == width, cut_from, keep_aspect, resample, mean, std, bgr)
    raise ValueError(f"{type(processor).__name__} pads images, or changes them in an unknown way. {_ADVICE}")


def _probe() -> np.ndarray:
    """Red rises to the right, blue downwards, and green half as fast in both directions."""
    down, right = (np.indices((_PROBE_HEIGHT, _PROBE_WIDTH)) + 0.5) / [[[_PROBE_HEIGHT]], [[_PROBE_WIDTH]]]
    return (255 * np.stack([right, (right + down) / 2, down], axis=-1)).round().astype(np.uint8)


def _slope(green: np.ndarray) -> float:
    """The share of the probe's edge that one pixel of the output spans. The ends are left out, where filters bend."""
    middle = green[len(green) // 8 : len(green) - len(green) // 8]
    return max(np.polyfit(np.arange(len(middle)), middle, 1)[0] / (255 / 2), 0.5 / len(green))


def _output(processor: Any, picture: np.ndarray) -> np.ndarray:
    """[height, width, 3]."""
    pixel_values = processor(Image.fromarray(picture), return_tensors="pt").get("pixel_values")
    if pixel_values is None or pixel_values.shape[:-2] != (1, 3):
        raise ValueError(f"{type(processor).__name__} cuts images into patches or tiles. {_ADVICE}")
    return pixel_values[0].permute(1, 2, 0).double().numpy()


def _timm_steps(config: Mapping[str, Any]) -> _Steps:
    _, height, width = config["input_size"]
    return _Steps(
        size=height,
        is_square=height == width,
        resize=int(height / config["crop_pct"]),
        keep_aspect=config.get("crop_mode") != "squash",
        resample=int(Image.Resampling[config["interpolation"].upper()]),
        mean=255 * np.array(config["mean"]),
        std=255 * np.array(config["std"]),
    )
