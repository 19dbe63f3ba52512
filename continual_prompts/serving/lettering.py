"""People's names for things, drawn into a picture. A name may be long, and in any script."""

import textwrap
from collections.abc import Iterator
from contextlib import suppress
from unicodedata import bidirectional

from PIL import Image, ImageDraw, ImageFont

MARGIN = 10  # pixels
# Pillow's own font has little more than ASCII. It finds these by name, where Linux, macOS or Windows has them.
SYSTEM_FONTS = ("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "arial.ttf", "msyh.ttc", "malgun.ttf")
_IN_NO_FONT = "\U0010ffff"

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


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
