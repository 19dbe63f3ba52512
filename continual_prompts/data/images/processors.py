"""What an image processor does. Its settings mean something else in each class, so it is measured on probe images."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

_PROBE_WIDTH = 512
_PROBE_HEIGHT = 256
_TOLERANCE = 3  # levels of 255, on average
_ADVICE = "Pass a processor= that only resizes, cuts out the centre and normalises, or choose another base model."


class ProcessorSteps(NamedTuple):
    size: int  # the output's edge
    is_square: bool
    resize: int | None  # the edge before the centre is cut out; None if nothing is cut
    keep_aspect: bool
    resample: int
    mean: Any  # by channel of the output, on the scale 0 to 255
    std: Any
    bgr: bool = False


def steps_of(processor: Any) -> ProcessorSteps:
    """Raises a `ValueError` unless these steps give the processor's own pixels."""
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
            return ProcessorSteps(height, height == width, cut_from, keep_aspect, resample, mean, std, bgr)
    raise ValueError(f"{type(processor).__name__} pads images, or changes them in an unknown way. {_ADVICE}")


def _probe() -> np.ndarray:
    """Red rises to the right, blue downwards, and green half as fast in both directions."""
    down, right = np.meshgrid(_places(_PROBE_HEIGHT), _places(_PROBE_WIDTH), indexing="ij")
    return (255 * np.stack([right, (right + down) / 2, down], axis=-1)).round().astype(np.uint8)


def _places(count: int) -> np.ndarray:
    return (np.arange(count) + 0.5) / count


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


def _timm_steps(config: Mapping[str, Any]) -> ProcessorSteps:
    _, height, width = config["input_size"]
    return ProcessorSteps(
        size=height,
        is_square=height == width,
        resize=int(height / config["crop_pct"]),
        keep_aspect=config.get("crop_mode") != "squash",
        resample=int(Image.Resampling[config["interpolation"].upper()]),
        mean=255 * np.array(config["mean"]),
        std=255 * np.array(config["std"]),
    )
