"""What an image processor of transformers or timm does, read from its settings."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

_CONVNEXT_WARPS_FROM = 384  # pixels; at such sizes ConvNeXt's processor, which ResNet shares, does not crop


class ProcessorSteps(NamedTuple):
    size: int  # the output's edge
    is_square: bool
    resize: int | None  # the edge before the centre is cut out; None if nothing is cut
    keep_aspect: bool
    resample: int
    mean: Any  # by channel, on the scale 0 to 255
    std: Any


def steps_of(processor: Any) -> ProcessorSteps:
    processor = getattr(processor, "image_processor", processor)  # CLIPProcessor holds one
    if hasattr(processor, "data_config"):
        return _timm_steps(processor.data_config)
    if not hasattr(processor, "image_mean"):
        raise ValueError(f"processor must be a transformers image processor, not {type(processor).__name__}.")
    crops = bool(getattr(processor, "do_center_crop", False))
    output = processor.crop_size if crops else processor.size
    size = _edge(output)
    resize = _edge(processor.size) if crops else None
    if not crops and getattr(processor, "crop_pct", None) and size < _CONVNEXT_WARPS_FROM:
        resize = int(size / processor.crop_pct)
    scale = processor.rescale_factor if processor.do_rescale else 1
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    return ProcessorSteps(
        size=size,
        is_square=output.get("height") == output.get("width"),
        resize=resize,
        keep_aspect=bool(processor.size.get("shortest_edge")),
        resample=int(processor.resample),
        mean=np.broadcast_to(mean, 3) / scale,
        std=np.broadcast_to(std, 3) / scale,
    )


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


def _edge(size: Any) -> int:
    return size.get("shortest_edge") or size["height"]
