"""What shows through a picture's transparent parts."""

from PIL import ExifTags, Image, ImageChops, ImageStat

_LIGHT_INK = 200  # of 255; what is lighter on average would fade into a white ground
_PREMULTIPLIED = 1  # among a TIFF's kinds of extra samples


def has_measured_band(image: Image.Image) -> bool:
    """Whether a TIFF's last band, which Pillow takes for alpha, is something else, such as infrared.

    Many programs call any fourth band alpha. But a true one leaves most pixels wholly clear or wholly opaque.
    """
    if image.format != "TIFF" or image.mode not in ("RGBA", "LA"):
        return False
    kinds = getattr(image, "tag_v2", {}).get(ExifTags.Base.ExtraSamples)
    clear, *between, solid = image.getchannel("A").histogram()
    return not kinds or (kinds[0] != _PREMULTIPLIED and sum(between) > clear + solid)


def on_ground(image: Image.Image, *, may_be_black: bool) -> Image.Image:
    """As RGB. The ground is white, or black behind light ink. What hides under a transparent pixel is arbitrary."""
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    ground = Image.new("RGB", image.size, "black" if may_be_black and _is_light(image) else "white")
    ground.paste(image, mask=image)
    return ground


def _is_light(image: Image.Image) -> bool:
    alpha = image.getchannel("A")
    light = ImageChops.multiply(image.convert("L"), alpha)
    return 255 * ImageStat.Stat(light).sum[0] > _LIGHT_INK * ImageStat.Stat(alpha).sum[0]
