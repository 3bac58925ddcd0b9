"""Collect a Dataset's samples, and make a scan of them."""

import io
import tempfile
from typing import Any

import numpy as np
from PIL import Image

from tensorprep.errors import UsageError, some
from tensorprep.storage.keys import Positions, as_keys, content_key
from tensorprep.tasks.sources.arrays.rows import Part, as_array, part_labels, scan_arrays
from tensorprep.tasks.sources.base.scan import Scan, position_ids, source_splits
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.pictures.decode import to_rgb
from tensorprep.tasks.sources.texts import scan_texts


class Spool:
    """Each sample is read once, into a file: a Dataset may be slow, random or beyond memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (a mapping outlives it)
        self._texts: list[str] = []
        self._shapes: list[tuple[int, ...]] = []
        self._first: tuple[str, np.dtype[Any]] | None = None

    def __len__(self) -> int:
        return len(self._texts) + len(self._shapes)

    def add(self, sample: Any) -> None:
        if isinstance(sample, str):
            self._require_like_first("text", np.dtype(str))
            self._texts.append(sample)
            return
        if is_picture := isinstance(sample, Image.Image):
            sample = sample if sample.mode == "L" else to_rgb(sample)
        array = as_array(sample)
        if array.dtype.kind not in "biuf":
            raise UsageError(
                f"Sample {len(self)} is a {type(sample).__name__}, not numbers or text."
            )
        self._require_like_first(
            "a picture" if is_picture else f"{array.dtype}{list(array.shape)}", array.dtype
        )
        self._shapes.append(array.shape)
        self._file.write(array.tobytes())

    def scan(self, parts: list[Part], source: SourceSpec, classes: Any) -> Scan:
        """`parts` have the positions of their samples as inputs."""
        classes = [str(name) for name in classes] if isinstance(classes, list | tuple) else None
        if self._first is None:
            raise UsageError("The data has no rows.")
        self._file.flush()
        if len(set(self._shapes)) == 1:
            rows = np.asarray(
                np.memmap(self._file, self._first[1], "r", 0, (len(self), *self._shapes[0]))
            )
            starts = np.cumsum([0, *(len(part.inputs) for part in parts)])
            for part, start in zip(parts, starts, strict=False):
                part.inputs = rows[start : start + len(part.inputs)]
            return scan_arrays(parts, source, classes)
        lengths = [len(part.inputs) for part in parts]
        ids = position_ids([(part.name, part.split) for part in parts], lengths)
        scan = scan_texts(ids, self._texts) if self._texts else self._scan_pictures(ids)
        scan.labels, scan.classes = part_labels(parts, source, classes)
        scan.splits = source_splits([(part.name, part.split) for part in parts], lengths)
        scan.splits_from = "" if scan.splits is None else f"the names {some(p.name for p in parts)}"
        scan.ids_are_positions = True
        return scan

    def _scan_pictures(self, ids: list[str]) -> Scan:
        pixels = np.memmap(self._file, np.uint8, "r")
        starts = np.cumsum([0, *map(np.prod, self._shapes)])

        def as_file(row: int) -> bytes:
            picture = Image.fromarray(
                pixels[starts[row] : starts[row + 1]].reshape(self._shapes[row])
            )
            picture.save(file := io.BytesIO(), "PPM")
            return file.getvalue()

        def read(rows: Positions) -> list[bytes]:
            return [as_file(row) for row in rows]

        return Scan(
            "images", ids, as_keys(content_key(as_file(row)) for row in range(len(self))), read
        )

    def _require_like_first(self, form: str, dtype: np.dtype[Any]) -> None:
        self._first = self._first or (form, dtype)
        if form != self._first[0]:
            raise UsageError(
                f"Sample {len(self)} is {form}, but the first is {self._first[0]}. "
                "Give all samples one dtype and shape, or give PIL images."
            )
