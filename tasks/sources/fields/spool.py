"""Collect a Dataset's samples, and make a scan of them."""

import io
import math
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from tensorprep.errors import UsageError, some
from tensorprep.storage.images.profiles import transform_of
from tensorprep.storage.keys import Array, as_keys, content_key, offsets_of
from tensorprep.tasks.codecs.arrays import NpyCodec, as_array, as_npy, dtype_of, npy_schema
from tensorprep.tasks.codecs.images.decode import as_shown, orientation
from tensorprep.tasks.codecs.raw import BytesCodec
from tensorprep.tasks.core.form import BYTES
from tensorprep.tasks.core.geometry.view import TURNS, UPRIGHT, turned
from tensorprep.tasks.core.remarks import UnclearError
from tensorprep.tasks.sources.arrays.rows import Part, part_labels, scan_arrays
from tensorprep.tasks.sources.base.scan import Scan, position_ids, source_splits
from tensorprep.tasks.sources.base.spec import FieldsSpec
from tensorprep.tasks.sources.fields.kinds import KINDS
from tensorprep.tasks.sources.image_traits import doubts_about_bits
from tensorprep.tasks.sources.texts import scan_texts

_PICTURE = "a picture"


class Spool:
    """Holds samples in a file, since a Dataset may be slow, random or larger than memory."""

    def __init__(self, source: FieldsSpec, *, has_followers: bool = False) -> None:
        """With `has_followers`, pictures keep their orientation, for masks to turn with them."""
        self._source, self._has_followers = source, has_followers
        # The pictures as their files would give them, from the first for which that differs.
        self._shown: Spool | None = None
        self._turns: dict[int, int] = {}  # by row
        self._brightest = 0  # of its 16-bit pictures
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (a mapping outlives it)
        self._texts: list[str] = []
        self._shapes: list[tuple[int, ...]] = []
        self._first: tuple[str, np.dtype[Any]] | None = None

    @property
    def holds_bytes(self) -> bool:
        """Whether its samples are the contents of files."""
        return self._first is not None and self._first[0] == BYTES

    def __len__(self) -> int:
        return len(self._texts) + len(self._shapes)

    def add(self, sample: Any) -> None:
        if isinstance(sample, str):
            self._require_like_first("text", np.dtype(str))
            self._texts.append(sample)
            return
        if isinstance(sample, Image.Image):
            self._add_picture(sample)
        else:
            self._add_array(sample, is_picture=False)

    def _add_picture(self, image: Image.Image) -> None:
        image.load()  # which turns a TIFF, and clears its orientation
        bits, profiles = self._source.bits, self._source.profiles and bool(transform_of(image))
        plain = shown = as_shown(image, None, profiles=False)
        if is_deep := image.mode.startswith("I"):
            self._brightest = max(self._brightest, int(np.asarray(image).max()))
        if profiles or (is_deep and bits):
            shown = as_shown(image, bits, profiles=profiles)
        turn = turn if (turn := orientation(image)) in TURNS else UPRIGHT
        if self._shown is None and (shown is not plain or turn != UPRIGHT):
            self._shown = self._copy()
        self._add_array(plain, is_picture=True)
        if self._shown is not None:
            if self._has_followers and turn != UPRIGHT:
                self._shown._turns[len(self._shown)], turn = turn, UPRIGHT
            self._shown._add_array(turned(np.asarray(shown), turn), is_picture=True)

    def _copy(self) -> "Spool":
        other = Spool(self._source)
        self._file.seek(0)
        shutil.copyfileobj(self._file, other._file)
        other._shapes, other._first = [*self._shapes], self._first
        return other

    def _add_array(self, sample: Any, *, is_picture: bool) -> None:
        if is_bytes := isinstance(sample, bytes):
            sample = np.frombuffer(sample, np.uint8)
        try:
            array = as_array(sample)
        except ValueError:  # its lists differ in length
            array = np.empty(0, object)
        if array.dtype.kind not in "biuf":
            raise UsageError(
                f"Sample {len(self)} is a {type(sample).__name__}, not numbers or text."
                + " Read its field `as: record`." * isinstance(sample, list | dict)
            )
        form = _PICTURE if is_picture else f"{dtype_of(array)} of rank {array.ndim}"
        self._require_like_first(BYTES if is_bytes else form, array.dtype)
        self._shapes.append(array.shape)
        self._file.write(array.tobytes())

    def scan(self, parts: list[Part], source: FieldsSpec, classes: Any) -> Scan:
        """Return a row for each sample. The `parts` have their samples' positions as inputs."""
        if not self._source.bits:
            for doubt in doubts_about_bits("in memory", self._brightest.bit_length()):
                raise UnclearError(doubt)
        scan = self._scan([*map(replace, parts)], source, classes)
        if self._shown is not None:
            scan = replace(self._shown._scan(parts, source, classes), draw_keys=scan.keys)
        if self._first and self._first[0] == _PICTURE:  # for `transform` to do the same
            scan.profiles = self._source.profiles
            scan.schema |= self._source.model_dump(include={"bits"}, exclude_none=True)
        return scan

    def _scan(self, parts: list[Part], source: FieldsSpec, classes: Any) -> Scan:
        classes = [str(name) for name in classes] if isinstance(classes, list | tuple) else None
        if self._first is None:
            raise UsageError("The data has no rows.")
        self._file.flush()
        is_even = len(set(self._shapes)) == 1 and 0 not in self._shapes[0]
        if is_even and self._first[0] != BYTES and not self._turns:
            rows = np.asarray(
                np.memmap(self._file, self._first[1], "r", 0, (len(self), *self._shapes[0]))
            )
            starts = np.cumsum([0, *(len(part.inputs) for part in parts)])
            for part, start in zip(parts, starts, strict=False):
                part.inputs = rows[start : start + len(part.inputs)]
            return scan_arrays(parts, source, classes)
        lengths = [len(part.inputs) for part in parts]
        ids = position_ids([(part.name, part.split) for part in parts], lengths)
        scan = scan_texts(self._texts, ids) if self._texts else self._scan_files(ids, *self._first)
        scan.labels, scan.classes = part_labels(parts, source, classes)
        scan.splits = source_splits([(part.name, part.split) for part in parts], lengths)
        scan.splits_from = "" if scan.splits is None else f"the names {some(p.name for p in parts)}"
        scan.ids_are_positions = True
        return scan

    def field(self, source: FieldsSpec, *, is_image: bool) -> Scan:
        """Return a scan of all samples, as one of several fields."""
        is_image = is_image or (self._first is not None and self._first[0] == _PICTURE)
        spec = FieldsSpec(data=(), layout=source.layout if is_image else "plain")
        return self.scan([Part("data", None, np.arange(len(self)))], spec, None)

    def _scan_files(self, ids: Sequence[str], form: str, dtype: np.dtype[Any]) -> Scan:
        """Return a scan in which each sample is the content of a file."""
        starts = offsets_of([*map(math.prod, self._shapes)])
        values = np.memmap(self._file, dtype, "r") if starts[-1] else np.empty(0, dtype)
        modality, encode = _AS_FILES.get(form, (NpyCodec.name, as_npy))

        def as_file(row: int) -> bytes:
            sample = np.asarray(values[starts[row] : starts[row + 1]]).reshape(self._shapes[row])
            return _as_png(sample, self._turns[row]) if row in self._turns else encode(sample)

        keys = as_keys(content_key(as_file(row)) for row in range(len(self)))
        scan = Scan(modality, ids, keys, lambda rows: [as_file(row) for row in rows])
        scan.typical_bytes = values.nbytes // len(self)
        if form not in _AS_FILES:
            scan.schema = npy_schema(dtype_of(np.empty(0, dtype)), set(self._shapes))
        return scan

    def _require_like_first(self, form: str, dtype: np.dtype[Any]) -> None:
        self._first = self._first or (form, dtype)
        if form != self._first[0]:
            raise UsageError(
                f"Sample {len(self)} is {form}, but the first is {self._first[0]}. "
                "Give all samples one dtype and rank, or give PIL images."
            )


def _as_ppm(pixels: Array) -> bytes:
    Image.fromarray(pixels).save(file := io.BytesIO(), "PPM")
    return file.getvalue()


def _as_png(pixels: Array, turn: int) -> bytes:
    (exif := Image.Exif())[ExifTags.Base.Orientation] = turn
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=0, exif=exif)
    return file.getvalue()


class SpooledField:
    """A field whose values no table's cell can hold. Some rows may lack one."""

    def __init__(self, kind: str | None, source: FieldsSpec) -> None:
        has_masks = any(spec.kind == "mask" for spec in source.fields.values())
        self._spool, self.rows = Spool(source, has_followers=has_masks), list[int]()
        self._is_image, self._kind = kind == "image", KINDS.get(kind or "")

    def add(self, row: int, value: Any) -> None:
        if value is not None:
            self._spool.add(
                self._kind.as_file(value) if self._kind and self._kind.as_file else value
            )
            self.rows.append(row)

    def scan(self, count: int, source: FieldsSpec) -> tuple[Scan, Array]:
        """Return a scan of `count` rows, and a mask of those without a value."""
        places = np.full(count, -1)
        places[self.rows] = np.arange(len(self.rows))
        scan = self._spool.field(source, is_image=self._is_image)
        if self._kind and self._kind.modality and self._spool.holds_bytes:
            scan = self._kind.adopt(scan, source)
        return scan.take(places), places < 0


_AS_FILES: dict[str, tuple[str, Callable[[Array], bytes]]] = {
    _PICTURE: ("images", _as_ppm),
    BYTES: (BytesCodec.name, np.ndarray.tobytes),
}
