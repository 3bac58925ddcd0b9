"""Read a stream of a container file through PyAV, and notice if it is damaged."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from tensorprep.errors import Reject
from tensorprep.tasks.codecs.media.formats import CUT_SHORT, library

_STATE_THEIR_LENGTH = ("mov", "matroska", "avi", "flv")


@contextmanager
def open_container(file: IO[bytes], format_name: str) -> Iterator[Any]:
    av = library("av", "Reading video, M4A, a rare codec, or an MP3 that states no length")
    try:
        with av.open(file, "r", format=format_name, metadata_errors="ignore") as container:
            yield container
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        raise Reject(f"the file cannot be decoded: {error.strerror}") from error


def stated_seconds(container: Any) -> float | None:
    return container.duration / 1e6 if (container.duration or 0) > 0 else None


def decoded(container: Any, stream: Any) -> Iterator[Any]:
    """Its frames. FFmpeg itself would patch damage up, and take a cut for the end."""
    end = 0.0
    for packet in container.demux():
        end = max(end, packet_end(packet))
        if packet.stream is not stream:
            continue
        if packet.is_corrupt:
            raise Reject(f"{CUT_SHORT} or damaged at {end:.1f} s")
        for frame in packet.decode():
            if frame.is_corrupt:
                raise Reject(f"the file is damaged at {end:.1f} s")
            yield frame
    is_stated = container.format.name.startswith(_STATE_THEIR_LENGTH)
    if (
        is_stated
        and (stated := stated_seconds(container))
        and end < min(stated - 0.5, 0.99 * stated)
    ):
        raise Reject(f"{CUT_SHORT}: it ends after {end:.1f} of {stated:.1f} s")


def packet_end(packet: Any) -> float:
    if (start := packet.dts if packet.pts is None else packet.pts) is None:
        return 0.0
    base = packet.time_base
    return float((start + (packet.duration or 0)) * base.numerator / base.denominator)
