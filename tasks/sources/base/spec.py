"""The `source:` settings of a pipeline."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import Field, PositiveInt, SerializeAsAny, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from tensorprep.tasks.core.settings import Encoded, Settings, listed, require_name
from tensorprep.tasks.sources.base.names import other_words, path_pattern, split_in_name
from tensorprep.tasks.sources.base.origin import ColumnKind, JoinSpec, Origin

NO_LABELS = "none"
MAX_FIELDS = 32
# The settings of rows that are there already, which any source may have once it is curated.
OF_COLUMNS = {"join", "where", "label", "label_separator", "split", "group", "time", "columns"}
OF_COLUMNS |= {"decimal", "day_first", "missing"}
_OF_ALL_PARTS = {*OF_COLUMNS, "parts", "fields", "classes", "label_type"}

FieldKind: TypeAlias = Literal[
    "image", "mask", "objects", "text", "record", "chat", "audio", "video", "array", "features",
    "bytes", "volume",
]  # fmt: skip


def _colour(given: Any) -> str:
    if isinstance(given, str) and re.fullmatch("#?[0-9a-f]{6}", given.strip(), re.IGNORECASE):
        return f"#{given.strip()[-6:].lower()}"
    if isinstance(given, list | tuple) and len(given) == 3 and all(v in range(256) for v in given):
        return f"#{bytes(map(int, given)).hex()}"
    raise ValueError(f'has {given!r} for a colour. Write [255, 128, 0], or "#ff8000" in quotes.')


class FieldSpec(Settings):
    """Where one field of each row comes from, and of what kind it is."""

    files: str | None = Field(None, description="Wildcards, by which files pair up.")
    column: str | list[str] | None = Field(None, description="By default the field's name.")
    kind: FieldKind | None = Field(None, alias="as", description="By default inferred.")
    colours: dict[str, Annotated[int, Field(ge=0, lt=2**31)]] | None = Field(
        None, min_length=1, description='A mask\'s value for each "#rrggbb"; or a list, from 0.'
    )

    @field_validator("colours", mode="before")
    @classmethod
    def _by_hexadecimal(cls, given: Any) -> Any:
        if not isinstance(given, dict | list):
            return given
        pairs = given.items() if isinstance(given, dict) else ((c, n) for n, c in enumerate(given))
        if len(colours := {_colour(colour): value for colour, value in pairs}) < len(given):
            raise ValueError("names a colour twice")
        return colours

    def columns(self, name: str) -> list[str]:
        """Return the titles of the columns that a field of this name reads."""
        return [self.column] if isinstance(self.column, str) else self.column or [name]

    @classmethod
    def from_shorthand(cls, given: Any) -> Any:
        if isinstance(given, str | list):
            return {"files" if "*" in given else "column": given}
        return {} if given is None else given


class Asked(Settings):
    """What the settings beside `parts` need of each part's columns."""

    written: list[str] = Field([])  # wanted as they are written, such as the keys of joins
    with_roles: list[str] = Field([])  # such as the label, which is then no feature
    kinds: dict[str, ColumnKind] = Field({})
    conditions: list[str] = Field([])


class SourceSpec(Origin):
    """The settings that sources share. Each kind adds its own in a subclass."""

    type: str | None = Field(None, description="Its kind, such as images, table, audio or coco.")
    ignore: list[str] = Field([], description="Files and folders to pass over, with wildcards.")
    fields: dict[str, FieldSpec] = Field({}, max_length=MAX_FIELDS, description="A row's parts.")
    pattern: str | None = Field(None, description="Where a path has {label}, {group} or more.")
    resplit: bool = Field(False, description="Draw splits though some names look like them.")
    label: str | list[str] | None = Field(None, min_length=1, description="Columns, or `none`.")
    classes: list[str] | None = Field(None, description="Pins the class numbers, in this order.")
    root: Path | None = Field(None, description="Where the images lie, if they lie apart.")
    join: list[JoinSpec] = Field([], description="Tables in which the rows look up more columns.")
    where: Annotated[list[str], listed] = Field([], description="SQL that a row must meet.")
    parts: dict[str, SerializeAsAny["SourceSpec"]] = Field({}, description="Sources, by name.")
    asked: SkipJsonSchema[Asked | None] = Field(None, exclude=True)  # of a part, while it is read

    @property
    def place(self) -> str:
        """Where the data is, in words."""
        return f"the parts {', '.join(self.parts)}" if self.parts else super().place

    @property
    def local_path(self) -> Path | None:
        return None if self.parts else super().local_path

    def origins(self) -> Iterator[Origin]:
        """Yield each place that is read: its own or those of its parts, and the joined tables'."""
        if not self.parts:
            yield self
        yield from (origin for part in self.parts.values() for origin in part.origins())
        yield from self.join

    def located(self, path_to: Callable[[Path], Path]) -> Self:
        database = self.model_dump(include={"path", "database"}) | {"password": self.password}
        joins = (join if join.has_place else join.model_copy(update=database) for join in self.join)
        changes = {
            "path": path_to(self.path),
            "root": self.root and path_to(self.root),
            "join": [join.located(path_to) for join in joins],
            "parts": {name: part.located(path_to) for name, part in self.parts.items()},
        }
        return self.model_copy(update=changes)

    @property
    def is_held_out_folder(self) -> bool:
        """Whether the source is a folder with a name such as test/."""
        is_folder, name = bool(self.local_path) and self.path.is_dir(), self.path.name
        return is_folder and bool(split_in_name(name)) and len(other_words(name)) < 2

    @property
    def has_paired_files(self) -> bool:
        """Whether the fields are given by wildcards, and not as columns."""
        return any(spec.files for spec in self.fields.values())

    def given(self) -> set[str]:
        """Return the names of the settings that differ from their defaults."""
        return {*self.model_dump(exclude_defaults=True)}

    def titles(self, basis: str) -> tuple[str, ...]:
        """Return the keys under which a new sample may have that field."""
        name = basis or next(iter(self.fields), "")
        if name in self.fields:
            return name, *self.fields[name].columns(name)[:1]
        return (name,) * bool(name)

    def for_field(self, name: str) -> Self:
        """Return the same settings with that field alone."""
        fields = {name: self.fields[name]} if self.fields else {}
        return self.model_copy(update={"fields": fields})

    def named_after(self, folder: Path) -> Path:
        """Return the path whose stem is the dataset's usual name."""
        if url := self.url or self.database:
            return Path(url.partition("?")[0])
        return folder / (self.path.expanduser() if self.local_path else "data")

    @classmethod
    def from_shorthand(cls, given: Any) -> Any:
        if isinstance(given, str | os.PathLike):
            given = {"path": given}
        if given is None or isinstance(given, cls):
            return given
        # A dict of arrays or of datasets is data; settings name a path, or have a word in them.
        is_settings = isinstance(given, dict) and (
            set(given) <= {"data", "classes", "options"}
            or isinstance(given.get("parts"), dict)
            or (
                "data" in given
                and any(isinstance(given.get(n), dict | list) for n in ("fields", "join", "where"))
            )
            or (
                "data" in given
                and any(isinstance(given.get(name), int) for name in cls.model_fields)
            )
            or any(isinstance(value, str | os.PathLike) for value in given.values())
        )
        return super().from_shorthand(given) if is_settings else {"data": given}

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.data is None and not (self.parts or {"path", "inputs"} & self.model_fields_set):
            raise ValueError("needs a `path`")
        if not self.query and not all(join.has_place for join in self.join):
            raise ValueError("a join's `query` needs a `path`, unless the source is a query too")
        for name, part in self.parts.items():
            require_name(name, "part")
            if part.parts:
                raise ValueError(f"the part '{name}' has parts. List those beside the others.")
        if self.parts and (others := self.given() - _OF_ALL_PARTS):
            raise ValueError(f"`{min(others)}` cannot stand beside `parts`. Set it in each part.")
        return self

    @field_validator("join", mode="before")
    @classmethod
    def _one_join_or_several(cls, join: Any) -> Any:
        return join if isinstance(join, list | tuple) else [join]

    @field_validator("fields", mode="before")
    @classmethod
    def _names_alone(cls, fields: Any) -> Any:
        is_list = isinstance(fields, list) and all(isinstance(name, str) for name in fields)
        return dict.fromkeys(fields) if is_list else fields

    @model_validator(mode="after")
    def _fields_of_one_sort(self) -> Self:
        for name, spec in self.fields.items():
            require_name(name, "field")
            may_be_column = not spec.files and (self.join or self.pattern)
            has_wildcards = not spec.column and "*" in (spec.files or "")
            if self.has_paired_files and not (may_be_column or has_wildcards):
                raise ValueError(f"the field '{name}' needs `files` with a *, such as \"**/*.txt\"")
            if not spec.kind and (name == "mask" or spec.colours):
                self.fields[name] = spec = spec.model_copy(update={"kind": "mask"})
            if spec.colours and spec.kind != "mask":
                raise ValueError(f"the field '{name}' has `colours`, which are for masks")
        if self.has_paired_files and self.data is not None:
            raise ValueError("fields in memory are the keys of dicts, and take no wildcards")
        if self.fields and {"text", "image", "inputs"} & self.given():
            raise ValueError("has `fields`, which take the place of `text`, `image` and `inputs`")
        return self

    @field_validator("ignore", mode="before")
    @classmethod
    def _one_or_several(cls, ignore: Any) -> Any:
        return [ignore] if isinstance(ignore, str) else ignore

    @field_validator("pattern")
    @classmethod
    def _valid_pattern(cls, pattern: str | None) -> str | None:
        if pattern is not None:
            path_pattern(pattern)
        return pattern

    @field_validator("classes")
    @classmethod
    def _distinct(cls, classes: list[str] | None) -> list[str] | None:
        if classes and len(set(classes)) < len(classes):
            raise ValueError("names a class twice")
        return classes


class PixelSpec(SourceSpec):
    """The settings of whatever reads images."""

    max_pixels: int = Field(150_000_000, gt=0, description="Larger images are rejected.")
    bands: list[PositiveInt] | None = Field(None, description="A TIFF's red, green and blue.")
    bits: int | None = Field(None, ge=8, le=16, description="How many a 16-bit image uses.")
    alpha: bool = Field(False, description="The fourth band really is transparency.")
    profiles: bool = Field(True, description="Convert images with an ICC profile to sRGB.")

    def decoding(self) -> dict[str, Any]:
        """Return the settings that decide all images' pixels. `profiles` is in the rows' keys."""
        return self.model_dump(include={"bands", "bits"}, exclude_defaults=True)

    @field_validator("bands")
    @classmethod
    def _grey_or_colour(cls, bands: list[int] | None) -> list[int] | None:
        if bands is not None and len(bands) not in (1, 3):
            raise ValueError("takes one band or three. To keep all bands, set `type: arrays`.")
        return bands


class AnnotationSpec(PixelSpec, Encoded):
    """The settings of whatever reads images with their boxes or masks."""

    boxes: Literal["xywh", "xyxy", "cxcywh"] | None = Field(None, description="A box's numbers.")
    keypoints: bool | None = Field(None, description="Whether YOLO's long lines are no polygons.")
    upright: bool | None = Field(None, description="Whether turned photos were annotated upright.")
    difficult: bool = Field(False, description="Give Pascal VOC's flag of each object too.")


class RowsSpec(SourceSpec):
    """The settings of whatever reads rows of numbers."""

    layout: Literal["chw", "hwc", "hw", "plain"] | None = Field(None, description="A row's axes.")
    label_type: Literal["class", "number"] | None = None


class FieldsSpec(AnnotationSpec, RowsSpec):
    """The settings of a source whose fields may be of any kind."""
