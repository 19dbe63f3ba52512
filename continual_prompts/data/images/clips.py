"""Video clips, read as a few frames: the clip is cut into equal segments, and each gives one."""

import random
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, dropwhile, islice
from typing import IO, Any, NamedTuple

from PIL import Image

from ...utils.extras import require_extra
from .costs import refuse_too_large
from .inputs import EncodedImage, FileSource, name_of, opened

SEGMENTS = 3
MAX_FRAMES = 100_000
MAX_FRAME_PIXELS = 36_000_000  # 8K
MAX_DECODED_PIXELS = 10**10  # on the way to a wanted frame
SHORT_FRAMES = 100  # a clip of no more is decoded whole, which costs little and finds any damage
SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm"),
    *(".mpg", ".mpeg", ".mts", ".m2ts", ".wmv", ".flv", ".ogv"),
)
_CLIP_START = re.compile(rb"....ftyp(?!hei|hev|mif|msf|avi)|RIFF....AVI |\x1aE\xdf\xa3", re.DOTALL)  # MP4, AVI, MKV
_OPENING_FRAMES = 8  # enough to see whether the times follow the order in which frames are shown
_CONTAINERS = "mov,avi,matroska,mpeg,mpegvideo,mpegts,asf,flv,ogg"  # no playlists, which would open other files


class _Timeline(NamedTuple):
    """What a clip's packets tell without being decoded. Times are in the stream's ticks."""

    length: int  # in frames
    times: list[int]  # of each frame, in order; empty if they cannot be trusted to number the frames
    key_times: list[int]  # of the frames at which decoding can start


def names_a_clip(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def is_clip(source: FileSource) -> bool:
    holds_one = isinstance(source, EncodedImage) and (source.is_clip or _CLIP_START.match(source.content) is not None)
    return holds_one or names_a_clip(name_of(source))


def load_clip(source: FileSource, rng: random.Random | None = None) -> list[Image.Image]:
    """Each segment's middle frame, or with `rng` a random one. A clip of very few frames repeats them."""
    with opened(source) as file:
        require_extra("video", "av", "clips")
        import av

        timeline = _scan(file)
        if rng:
            # The check has seen only a long clip's middle frames. Damage elsewhere must not stop training.
            with suppress(av.FFmpegError, ValueError):
                return _pictures(file, timeline, [rng.random() for _ in range(SEGMENTS)])
        return _pictures(file, timeline, [0.5] * SEGMENTS)


def _pictures(file: IO[bytes], timeline: _Timeline, places: list[float]) -> list[Image.Image]:
    """`places` are from 0 to 1, each within its segment."""
    wanted = [int((segment + place) / SEGMENTS * timeline.length) for segment, place in enumerate(places)]
    is_long = timeline.length > SHORT_FRAMES
    frames = _by_seeking(file, timeline, wanted) if is_long and timeline.times else None
    frames = frames or _in_order(file, wanted, stop=max(wanted) + 1 if is_long else timeline.length)
    return [frame.to_image().rotate(frame.rotation, expand=True) for frame in frames]  # phones store a turn


def _open(file: IO[bytes]) -> Any:
    import av

    file.seek(0)
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        container = av.open(file, "r", container_options={"format_whitelist": _CONTAINERS}, **lenient)
    except (av.FFmpegError, OSError) as error:
        raise ValueError("it is damaged, or not a clip in a supported format") from error
    for stream in container.streams.video:
        if stream.codec_context:  # against frames that no header states. Given to av.open, this can crash PyAV.
            stream.codec_context.options = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}
    return container


def _refuse_costly(frame: Any, count: int) -> None:
    """Asked of each of the `count` frames that must be decoded, since a clip may change its resolution midway."""
    refuse_too_large(frame.width, frame.height, MAX_FRAME_PIXELS)
    if count * frame.width * frame.height > MAX_DECODED_PIXELS:
        raise ValueError(
            f"reaching its frames means decoding more than the limit of {MAX_DECODED_PIXELS:,} pixels; "
            "shorten it, or save it as MP4 with more key frames"
        )


def _scan(file: IO[bytes]) -> _Timeline:
    """From the packets, since headers often have no count of frames, or a wrong one."""
    with _open(file) as container:
        stream = next(iter(container.streams.video), None)
        if stream is None or stream.codec_context is None:
            raise ValueError("it holds no video in a supported codec")
        _refuse_costly(stream.codec_context, 1)
        codec = stream.codec_context.name
        times = []
        key_times = []
        hides_frames = False
        ends: dict[int, int] = defaultdict(int)  # by stream, since the sound may outlast the picture
        for packet in container.demux():
            own = packet.stream
            ends[own.index] = max(ends[own.index], (packet.pts or packet.dts or 0) + (packet.duration or 0))
            if own is not stream:
                continue
            if packet.size > 0 and not packet.is_discard:
                times.append(packet.pts)
                hides_frames |= _shows_nothing(packet, codec)
            if packet.is_keyframe:
                key_times.append(packet.pts)
            if packet.is_corrupt:
                raise ValueError(f"it is cut short or damaged at frame {len(times)}")
            if len(times) > MAX_FRAMES:
                raise ValueError(f"it has more than the limit of {MAX_FRAMES:,} frames")
        seconds = max(
            (float(end * container.streams[index].time_base) for index, end in ends.items() if end), default=0
        )
        if seconds + 0.5 < 0.9 * (stated := _stated_seconds(container)):
            raise ValueError(f"it is cut short, after {seconds:.1f} of its {stated:.1f} seconds")
    if hides_frames or None in times or None in key_times or len(set(times)) < len(times):
        return _Timeline(len(times), [], [])
    is_one_recording = key_times == sorted(key_times)  # in files that were joined, the clock starts again
    return _Timeline(len(times), sorted(times) if is_one_recording else [], key_times)


def _shows_nothing(packet: Any, codec: str) -> bool:
    """VP8 has frames that only serve as references, and MPEG-4 has empty ones that stand for a repeat."""
    if codec == "vp8":
        return not memoryview(packet)[0] & 0x10
    return codec == "mpeg4" and packet.size <= 8


def _stated_seconds(container: Any) -> float:
    """The length in the header, for the formats that end without complaint when they are cut."""
    stream = container.streams.video[0]
    lengths = {"avi": stream.frames * stream.time_base, "matroska,webm": (container.duration or 0) / 1e6}
    return float(lengths.get(container.format.name, 0))


def _in_order(file: IO[bytes], wanted: list[int], stop: int) -> list[Any]:
    with _open(file) as container:
        found = {}
        frame = None
        for index, frame in enumerate(islice(container.decode(video=0), stop)):
            _refuse_costly(frame, stop)
            if index in wanted:
                found[index] = frame
        if frame is None:
            raise ValueError("it holds no frames")
        return [found.get(index, frame) for index in wanted]  # a few packets give no frame, so the end may come early


def _by_seeking(file: IO[bytes], timeline: _Timeline, wanted: list[int]) -> list[Any] | None:
    """The frames that `_in_order` would give, or None if the decoder's frames are not those of the timeline."""
    import av

    with _open(file) as container, suppress(av.FFmpegError):
        # A recording that was cut out of another starts with packets that give no frame, and these do not count.
        opening = [frame.pts for frame in islice(container.decode(video=0), _OPENING_FRAMES)]
        times = list(dropwhile(lambda time: [time] != opening[:1], timeline.times))
        if not opening or opening != times[: len(opening)]:
            return None
        frames = []
        for index in wanted:
            time = times[min(index, len(times) - 1)]
            if (frame := _frame_at(container, time, times, timeline.key_times)) is None:
                return None
            frames.append(frame)
        return frames
    return None


def _frame_at(container: Any, time: int, times: list[int], key_times: list[int]) -> Any:
    """Decoded from the key frame before it. None unless just the expected frames come on the way."""
    key = bisect_right(key_times, time) - 1
    if key < 0:
        return None
    expected = times[bisect_left(times, key_times[key]) : bisect_right(times, time)]
    frames = dropwhile(lambda frame: (frame.pts or 0) < expected[0], _frames_from(container, key_times, key))
    for expected_time, frame in zip(expected, frames, strict=False):
        _refuse_costly(frame, len(expected))
        if frame.pts != expected_time:
            return None
        if frame.pts == time:
            return frame
    return None


def _frames_from(container: Any, key_times: list[int], key: int) -> Iterator[Any]:
    stream = container.streams.video[0]
    # One key frame early, since MPEG files seek only roughly. What lies between is skipped without decoding.
    container.seek(key_times[key - 1] if key else min(0, key_times[0]), stream=stream)
    packets = dropwhile(lambda packet: packet.pts != key_times[key], container.demux(stream))
    return chain.from_iterable(packet.decode() for packet in packets)
