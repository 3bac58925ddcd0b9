"""Each kind of source, and the settings of them all. Importing a kind here registers it."""

# ruff: noqa: F401

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field, SerializeAsAny, create_model

from tensorprep.tasks.core.codec import Codec
from tensorprep.tasks.sources.arrays.cifar import CifarSource
from tensorprep.tasks.sources.arrays.reader import ArraySource
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.exports import ExportSource
from tensorprep.tasks.sources.fields.paired import PairedSource
from tensorprep.tasks.sources.images import ImageSource
from tensorprep.tasks.sources.media import AudioSource, VideoSource
from tensorprep.tasks.sources.memory.spec import MemorySpec
from tensorprep.tasks.sources.objects.coco import CocoSource
from tensorprep.tasks.sources.objects.cvat import CvatSource
from tensorprep.tasks.sources.objects.labelme import LabelMeSource
from tensorprep.tasks.sources.objects.voc import VocSource
from tensorprep.tasks.sources.objects.yolo import YoloSource
from tensorprep.tasks.sources.source import Source
from tensorprep.tasks.sources.tables.reader import TableSource
from tensorprep.tasks.sources.texts import TextSource
from tensorprep.tasks.sources.volumes.source import VolumeSource

SOURCES: list[type[Source[Any]]] = [
    kind for kind in [*vars().values()] if Source in getattr(kind, "__mro__", ())[1:]
]

if TYPE_CHECKING:
    AnySourceSpec = MemorySpec
else:
    # What a pipeline may say of its source before the files have told its kind.
    _specs = dict.fromkeys([MemorySpec, *(kind.settings for kind in SOURCES)])
    _as_part = BeforeValidator(lambda given: AnySourceSpec.model_validate(given))
    AnySourceSpec = create_model(
        "AnySourceSpec",
        __base__=tuple(spec for spec in _specs if sum(issubclass(s, spec) for s in _specs) == 1),
        __module__=__name__,
        parts=(dict[str, Annotated[SerializeAsAny[SourceSpec], _as_part]], Field({})),
    )


def codec_of(scan: Scan) -> Codec:
    """Return the codec of a scan's one field."""
    about = scan.profiles, scan.words, scan.typical_bytes, scan.exported is not None
    return scan.codec(scan.schema, scan.dialect, *about)
