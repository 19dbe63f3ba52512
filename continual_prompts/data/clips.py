"""Video clips, read as a few frames: the clip is cut into equal segments, and each gives one."""

import io
import random
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image

from ..utils.extras import require_extra
from .images import EncodedImage, UnreadableImageError, refuse_too_large

SEGMENTS = 3
MAX_FRAMES = 100_000
SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm"),
    *(".mpg", ".mpeg", ".mts", ".m2ts", ".wmv", ".flv", ".ogv"),
)
_CONTAINERS = "mov,avi,matroska,mpeg,mpegvideo,mpegts,asf,flv,ogg"  # no playlists, which would open other files


def names_a_clip(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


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
    try:
        return av.open(file, "r", container_options={"format_whitelist": _CONTAINERS}, metadata_errors="ignore")
    except (av.FFmpegError, OSError) as error:
        raise ValueError("it is damaged, or not a clip in a supported format") from error


def _count_frames(file: BinaryIO) -> int:
    """From the packets, which takes no decoding. Headers often have no count, or a wrong one."""
    with _open(file) as container:
        stream = next(iter(container.streams.video), None)
        count = 0
        seconds = 0.0
        if stream is None or stream.codec_context is None:
            raise ValueError("it holds no video in a supported codec")
        refuse_too_large(stream.width, stream.height)
        for packet in container.demux():  # of all streams, since the sound may outlast the picture
            ticks = (packet.pts or packet.dts or 0) + (packet.duration or 0)
            seconds = max(seconds, float(ticks * packet.time_base))
            if packet.stream is stream:
                count += packet.size > 0 and not packet.is_discard
                if packet.is_corrupt:
                    raise ValueError(f"it is cut short or damaged at frame {count}")
            if count > MAX_FRAMES:
                raise ValueError(f"it has more than the limit of {MAX_FRAMES:,} frames")
        if seconds + 0.5 < 0.9 * (stated := _stated_seconds(container)):
            raise ValueError(f"it is cut short, after {seconds:.1f} of its {stated:.1f} seconds")
        return count


def _stated_seconds(container: Any) -> float:
    """The length in the header, for the formats that end without complaint when they are cut."""
    stream = container.streams.video[0]
    lengths = {"avi": stream.frames * stream.time_base, "matroska,webm": (container.duration or 0) / 1e6}
    return float(lengths.get(container.format.name, 0))


def _decode(file: BinaryIO, wanted: list[int]) -> list[Image.Image]:
    """To the end, whichever frames are wanted: a clip that was checked must not fail later, in training."""
    with _open(file) as container:
        found = {}
        frame = None
        for index, frame in enumerate(container.decode(video=0)):
            if index in wanted:
                found[index] = frame
        if frame is None:
            raise ValueError("it holds no frames")
        frames = [found.get(index, frame) for index in wanted]  # a few packets give no frame, so the end may come early
        return [one.to_image().rotate(one.rotation, expand=True) for one in frames]  # phones store a turn
