"""Each kind of field, by the name that stores hold."""

from tensorprep.tasks.codecs.arrays import ArrayCodec, NpyCodec
from tensorprep.tasks.codecs.chat.codec import ChatCodec
from tensorprep.tasks.codecs.images.codec import ImageCodec
from tensorprep.tasks.codecs.masks.codec import MaskCodec
from tensorprep.tasks.codecs.media.codecs import AudioCodec, VideoCodec
from tensorprep.tasks.codecs.objects.codec import ObjectsCodec
from tensorprep.tasks.codecs.raw import BytesCodec
from tensorprep.tasks.codecs.records import RecordCodec
from tensorprep.tasks.codecs.tables.codec import TableCodec
from tensorprep.tasks.codecs.text import TextCodec
from tensorprep.tasks.codecs.volumes.codecs import VolumeCodec, VolumeMaskCodec
from tensorprep.tasks.core.codec import Codec

CODECS: list[type[Codec]] = [
    ArrayCodec,
    AudioCodec,
    BytesCodec,
    ChatCodec,
    ImageCodec,
    MaskCodec,
    NpyCodec,
    ObjectsCodec,
    RecordCodec,
    TableCodec,
    TextCodec,
    VideoCodec,
    VolumeCodec,
    VolumeMaskCodec,
]


def codec_named(name: str) -> type[Codec]:
    """Return the codec that a scan or a store names."""
    return {codec.name: codec for codec in CODECS}[name]
