"""Each kind of source, and through them each kind of field."""

from tensorprep.tasks.codecs.registry import codec_named
from tensorprep.tasks.core.codec import Codec
from tensorprep.tasks.sources import media, texts
from tensorprep.tasks.sources.arrays import cifar
from tensorprep.tasks.sources.arrays import reader as arrays
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.exports import reader as exports
from tensorprep.tasks.sources.images import reader as images
from tensorprep.tasks.sources.objects import reader as objects
from tensorprep.tasks.sources.tables import reader as tables

# By `type:`. In a mixed folder the one with the most files wins, and of equals the first.
READERS = {
    "cifar": cifar.READER,
    "arrays": arrays.READER,
    "table": tables.READER,
    "images": images.READER,
    "text": texts.READER,
    "audio": media.AUDIO,
    "video": media.VIDEO,
    **objects.READERS,
    "export": exports.READER,
}


def codec_of(scan: Scan, source: SourceSpec) -> Codec:
    kind = codec_named(scan.modality)
    about = scan.profiles, scan.words, scan.typical_bytes, scan.exported is not None
    return kind(scan.schema, source.dialect(), *about)


AnySourceSpec = SourceSpec
