"""Video clips, read as a few frames: the clip is cut into equal segments, and each gives one."""

import io
import random
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image

from ..extras import require_extra
from .images import EncodedImage, UnreadableImageError, refuse_too_large

SEGMENTS = 3
MAX_FRAMES = 100_000
SUFFIXES = (".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".wmv", ".flv", ".ogv")
_CONTAINERS = "mov,avi,matroska,mpeg,mpegvideo,mpegts,asf,flv,ogg"  # no playlists, which would open other files


def load_clip(source: Path | EncodedImage, rng: random.Random | None = None) -> list[Image.Image]:
    """Each segment's middle frame, or with `rng` a random one. A clip of very few frames repeats them."""
    try:
        require_extra("video", "av", "clips")
        with io.BytesIO(source.content) if isinstance(source, EncodedImage) else source.open("rb") as file:
            count = _count_frames(file)
            places = [(segment + (rng.random() if rng else 0.5)) / SEGMENTS for segment in range(SEGMENTS)]
            return _decode(file, [int(place * count) for place in places])
    except Exception as error:  # decoders raise many kinds on damaged files
        name = source.name if isinstance(source, EncodedImage) else source
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise UnreadableImageError(f"Cannot read {name}: {reason}.") from error


def _open(file: BinaryIO) -> Any:
    import av

    file.seek(0)
    return av.open(file, "r", container_options={"format_whitelist": _CONTAINERS}, metadata_errors="ignore")


def _count_frames(file: BinaryIO) -> int:
    """From the packets, which takes no decoding. Headers often have no count, or a wrong one."""
    with _open(file) as container:
        if not container.streams.video:
            raise ValueError("it holds no video")
        stream, count = container.streams.video[0], 0
        refuse_too_large(stream.width, stream.height)
        for packet in container.demux(stream):
            count += packet.size > 0 and not packet.is_discard
            if packet.is_corrupt:
                raise ValueError(f"it is cut short or damaged at frame {count}")
            if count > MAX_FRAMES:
                raise ValueError(f"it has more than the limit of {MAX_FRAMES:,} frames")
        return count


def _decode(file: BinaryIO, wanted: list[int]) -> list[Image.Image]:
    with _open(file) as container:
        found, frame = {}, None
        for index, frame in enumerate(islice(container.decode(video=0), wanted[-1] + 1)):
            if index in wanted:
                found[index] = frame
        if frame is None:
            raise ValueError("it holds no frames")
        frames = [found.get(index, frame) for index in wanted]  # a few packets give no frame, so the end may come early
        return [one.to_image().rotate(one.rotation, expand=True) for one in frames]  # phones store a turn
