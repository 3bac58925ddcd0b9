"""Each kind of source, and through them each kind of field."""

from tensorprep.tasks.sources import texts
from tensorprep.tasks.sources.arrays import cifar
from tensorprep.tasks.sources.arrays import reader as arrays
from tensorprep.tasks.sources.base.codec import Codec
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.images import reader as images
from tensorprep.tasks.sources.tables import reader as tables

# By `type:`. In a mixed folder the one with the most files wins, and of equals the first.
READERS = {
    "cifar": cifar.READER,
    "arrays": arrays.READER,
    "table": tables.READER,
    "images": images.READER,
    "text": texts.READER,
}


def codec_named(name: str) -> type[Codec]:
    return {reader.codec.name: reader.codec for reader in READERS.values()}[name]


def codec_of(scan: Scan, source: SourceSpec) -> Codec:
    return codec_named(scan.modality)(scan.schema, source.dialect(), scan.profiles, scan.words)
