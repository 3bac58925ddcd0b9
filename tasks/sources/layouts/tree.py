"""The files of a source, and what is known of them so far."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Self

from tensorprep.storage.format.table import SPLITS
from tensorprep.storage.index.database import Index
from tensorprep.storage.meta.table import Meta
from tensorprep.tasks.core.files.listing import ARCHIVE, SHARD, File
from tensorprep.tasks.core.remarks import Remarks
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.names import split_in_name
from tensorprep.tasks.sources.base.spec import SourceSpec

# Words that say what a folder holds, and not of which class.
IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "jpg", "jpeg", "png"}
FILLER_WORDS = {*IMAGE_WORDS, "data", "dataset", "files", "set", "split"}


@dataclass
class Folder:
    path: str
    names: list[str]  # the parts of its path that no layout has explained
    files: list[str] = field(default_factory=list)
    split: int | None = None

    def mentions(self, words: Iterable[str]) -> bool:
        """Return whether a word, in any case, is in the name of any of its files."""
        names = "\0".join(["", *self.files]).replace(f"\0{self.path}/", "\0").casefold()
        return any(word in names for word in words)


@dataclass
class Tree(Remarks):
    """A source's files by folder. Each layout explains the part of it that it knows."""

    folders: list[Folder]
    source: SourceSpec
    others: Sequence[File]  # the files that give no rows, and may list their labels or splits
    cache: PartCache
    whole_files: bool  # false if a file holds many rows
    labels: dict[str, str] = field(default_factory=dict)  # these three by file
    splits: dict[str, int] = field(default_factory=dict)
    groups: dict[str, str] = field(default_factory=dict)
    captured: dict[str, dict[str, str]] = field(default_factory=dict)  # by the pattern's part

    @classmethod
    def of(
        cls,
        names: Iterable[str],
        source: SourceSpec,
        others: Sequence[File] = (),
        cache: PartCache | None = None,
        *,
        whole_files: bool = True,
    ) -> Self:
        folders: dict[str, Folder] = {}
        for name in names:
            if (path := name.rpartition("/")[0]) not in folders:
                folders[path] = Folder(path, _names(path, source))
            folders[path].files.append(name)
        cache = cache or PartCache(Index(None), source)
        return cls([*folders.values()], source, [*others], cache, whole_files)

    def files(self) -> Iterator[str]:
        return chain.from_iterable(folder.files for folder in self.folders)

    def captured_of(self, names: Sequence[str]) -> Meta | None:
        """Return what the pattern has captured of some files, as their metadata."""
        if not self.captured:
            return None
        import pyarrow as pa

        words = {part: [*map(of_files.get, names)] for part, of_files in self.captured.items()}
        return Meta.of(
            [pa.table({part: pa.array(words[part], pa.large_string()) for part in words})]
        )

    def by_split(self) -> list[list[Folder]]:
        splits = dict.fromkeys(folder.split for folder in self.folders)
        return [[folder for folder in self.folders if folder.split == split] for split in splits]

    def is_pinned(self, name: str) -> bool:
        """Return whether `classes:` lists the name, which is then a class whatever it says."""
        return name in (self.source.classes or ())

    def remove(self, names: Iterable[str]) -> None:
        gone = set(names)
        for folder in self.folders if gone else ():
            folder.files = [name for name in folder.files if name not in gone]
        self.folders = [folder for folder in self.folders if folder.files]

    def leave_out(self, kind: str, names: list[str]) -> None:
        self.remove(names)
        self.pass_over(kind, names)

    def label_from(self, file: File, labels: dict[str, str]) -> None:
        """Take the labels that one of the other files lists."""
        self.labels |= labels
        self.labels_from = " and ".join(dict.fromkeys(filter(None, [self.labels_from, file.name])))
        self.used.add(file.id)


def _names(path: str, source: SourceSpec) -> list[str]:
    """Return a path's folders. An archive counts as one, and a numbered shard as none."""
    names = path.split("/") if path else []
    for at, name in enumerate(names):
        if ARCHIVE.search(name) and (source.url or Path(source.path, *names[: at + 1]).is_file()):
            stem = ARCHIVE.sub("", name)
            if SHARD.search(stem):
                split = split_in_name(stem)
                stem = "" if split is None else SPLITS[split]
            is_repeated = stem in (*names[at - 1 : at], *names[at + 1 : at + 2])
            return names[:at] + [stem] * bool(stem and not is_repeated) + names[at + 1 :]
    return names
