"""The choices in decoding on which the pixels depend. A model saves them, and so always sees a file alike."""

from typing import NamedTuple

USUAL_EDGE = 320  # pixels; a 12-megapixel JPEG keeps this at an eighth of its size, and it serves inputs of 224


class Decoding(NamedTuple):
    """The defaults are those of format 1."""

    reduced_edge: int | None = None  # a large picture is shrunk, but its shorter edge keeps at least this many pixels
    colour_profiles: bool = False  # whether an ICC profile is converted to sRGB
    declared_depth: bool = False  # whether a 12-bit TIFF is scaled as one, and not as 16 bits
    pixel_range: tuple[float, ...] | None = None  # the levels of deep pixels that become black and white
    judges_alpha: bool = False  # whether light ink gets a black ground, and a TIFF's infrared band is no alpha


FULL_SIZE = Decoding()
USUAL = Decoding(USUAL_EDGE, colour_profiles=True, declared_depth=True, judges_alpha=True)  # of most new models
