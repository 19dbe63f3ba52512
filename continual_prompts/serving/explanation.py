"""Grad-CAM (Selvaraju et al., 2017): a picture of the patches that raise a class's score."""

import textwrap
from collections.abc import Iterator
from contextlib import suppress
from unicodedata import bidirectional

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ..model import ContinualModel

PANEL = 336  # pixels
CAPTION = 32
GAP = 8
_HEAT = np.array([[0, 0, 4], [87, 16, 110], [188, 55, 84], [249, 142, 9], [252, 255, 164]])  # from cold to hot
MARGIN = 10  # pixels
# Pillow's own font has little more than ASCII. It finds these by name, where Linux, macOS or Windows has them.
SYSTEM_FONTS = ("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "arial.ttf", "msyh.ttc", "malgun.ttf")
_IN_NO_FONT = "\U0010ffff"

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def grad_cams(model: ContinualModel, pixel_values: Tensor, class_id: int) -> dict[str, Tensor]:
    """For one image, a map [rows, columns] of the model's logit and of each of the method's further scores."""
    backbone = model.method.backbone
    backbone.require_layers("Explaining", "It has no patches to draw.")
    edge = model.preprocessing.size // backbone.image.patch_size
    pixel_values = pixel_values.to(model.device, copy=True).requires_grad_()
    with torch.enable_grad(), backbone.recording_patches() as passes:
        logit = model(pixel_values).logits[:, class_id]
        scores = {"model": logit, **model.method.further_scores(pixel_values, class_id)}

    def grad_cam(score: Tensor) -> Tensor:
        """Summed over the image's passes through the backbone. The patches are each pass's last tokens."""
        gradients = torch.autograd.grad(score, passes, retain_graph=True, materialize_grads=True)
        pairs = zip(passes, gradients, strict=True)
        parts = [tokens[0, -(edge**2) :] @ gradient[0, -(edge**2) :].mean(dim=0) for tokens, gradient in pairs]
        return torch.stack(parts).sum(dim=0).relu().view(edge, edge).detach().cpu()

    return {title: grad_cam(score) for title, score in scores.items()}


def draw(image: Image.Image, maps: dict[str, Tensor], class_name: str, note: str) -> Image.Image:
    """Under the class's name and the `note`: the image, and beside it each map laid over it."""
    image = image.resize((PANEL, PANEL), Image.Resampling.BICUBIC)
    panels = {"image": image} | {title: Image.blend(image, _heat(values), 0.55) for title, values in maps.items()}
    width = len(panels) * (PANEL + GAP) - GAP
    name_strip = lettered(class_name, width, size=22)
    note_strip = lettered(note, width, size=17)
    panels_top = name_strip.height + note_strip.height + 2 * GAP

    sheet = Image.new("RGB", (width, panels_top + PANEL + CAPTION), "white")
    sheet.paste(name_strip, (0, GAP))
    sheet.paste(note_strip, (0, GAP + name_strip.height))
    for place, (title, panel) in enumerate(panels.items()):
        left = place * (PANEL + GAP)
        sheet.paste(panel, (left, panels_top))
        sheet.paste(lettered(title, PANEL, size=17), (left, panels_top + PANEL + GAP // 2))
    return sheet


def _heat(values: Tensor) -> Image.Image:
    levels = Image.fromarray((values / values.max().clamp(min=1e-30)).numpy())
    smooth = np.asarray(levels.resize((PANEL, PANEL), Image.Resampling.BICUBIC))
    stops = np.linspace(0, 1, len(_HEAT))
    return Image.fromarray(np.dstack([np.interp(smooth, stops, channel) for channel in _HEAT.T]).astype(np.uint8))


def lettered(text: str, width: int, size: int) -> Image.Image:
    """All of `text`, on a white strip that is as high as its lines need."""
    font = min(_fonts(size), key=lambda font: len(_missing_letters(text, font)))
    lines = _wrapped(spelled_for(text, font), font, width - 2 * MARGIN)
    line_height = round(1.4 * size)
    strip = Image.new("RGB", (width, line_height * len(lines)), "white")
    pen = ImageDraw.Draw(strip)
    for place, line in enumerate(lines):
        pen.text((width / 2, (place + 0.5) * line_height), line, "black", font, anchor="mm")
    return strip


def spelled_for(text: str, font: Font) -> str:
    """`text` with a code in place of each letter that `font` would draw wrongly, and a note if there is one."""
    missing = _missing_letters(text, font)
    codes = {ord(letter): f"<U+{ord(letter):04X}>" for letter in missing}
    note = " (letters that could not be drawn are given as Unicode numbers)" if missing else ""
    return text.translate(codes) + note


def _fonts(size: int) -> Iterator[Font]:
    yield ImageFont.load_default(size)
    for name in SYSTEM_FONTS:
        with suppress(OSError):
            yield ImageFont.truetype(name, size)


def _missing_letters(text: str, font: Font) -> set[str]:
    def shape(letter: str) -> tuple[float, bytes]:
        return font.getlength(letter), bytes(font.getmask(letter))

    empty_box = shape(_IN_NO_FONT)
    missing = {letter for letter in set(text) if not letter.isprintable() or shape(letter) == empty_box}
    if getattr(font, "layout_engine", None) != ImageFont.Layout.RAQM:  # then Arabic and Hebrew would run backwards
        missing |= {letter for letter in text if bidirectional(letter) in ("R", "AL")}
    return missing


def _wrapped(text: str, font: Font, width: int) -> list[str]:
    letters_per_line = len(text)
    lines = [text]
    while (widest := max(map(font.getlength, lines))) > width:
        letters_per_line = min(letters_per_line - 1, int(letters_per_line * width / widest))
        lines = textwrap.wrap(text, letters_per_line)
    return lines
