"""The files of a source, and what is known of them so far."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

from tensorprep.storage.format.table import SPLITS
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.opening import SUFFIX
from tensorprep.tasks.core.remarks import UNRELATED, Remarks
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.base.split_words import split_in_name

# Words that say what a folder holds, and not of which class.
IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "jpg", "jpeg", "png"}
SHARD = re.compile(r"(^|\D)(\d{4,}|0\d\d)$")  # as in train-000123
FILLER_WORDS = {*IMAGE_WORDS, "data", "dataset", "files", "set", "split"}


@dataclass
class Folder:
    path: str
    names: list[str]  # the parts of its path that no layout has explained
    files: list[str] = field(default_factory=list)
    split: int | None = None


@dataclass
class Tree(Remarks):
    folders: list[Folder]
    source: SourceSpec
    others: Sequence[File]
    whole_files: bool  # false if a file holds many rows
    labels: dict[str, str] = field(default_factory=dict)  # these three by file
    splits: dict[str, int] = field(default_factory=dict)
    groups: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        names: Iterable[str],
        source: SourceSpec,
        others: Sequence[File] = (),
        *,
        whole_files: bool = True,
    ) -> Self:
        folders: dict[str, Folder] = {}
        for name in names:
            if (path := name.rpartition("/")[0]) not in folders:
                folders[path] = Folder(path, _names(path, source))
            folders[path].files.append(name)
        tree = cls(list(folders.values()), source, others, whole_files)
        tree.pass_over(UNRELATED, (file.id for file in others))
        return tree

    def files(self) -> Iterator[str]:
        return (name for folder in self.folders for name in folder.files)

    def by_split(self) -> list[list[Folder]]:
        splits = dict.fromkeys(folder.split for folder in self.folders)
        return [[folder for folder in self.folders if folder.split == split] for split in splits]

    def is_pinned(self, name: str) -> bool:
        """What `classes:` lists is a class, whatever it looks like."""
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
        self.make_use_of(file)

    def make_use_of(self, file: File) -> None:
        self.passed_over[UNRELATED].remove(file.id)


def _names(path: str, source: SourceSpec) -> list[str]:
    """An archive counts as the folder that it would unpack to, and a numbered shard as none."""
    names = path.split("/") if path else []
    for at, name in enumerate(names):
        if SUFFIX.search(name) and source.path.joinpath(*names[: at + 1]).is_file():
            stem = SUFFIX.sub("", name)
            if SHARD.search(stem):
                split = split_in_name(stem)
                stem = "" if split is None else SPLITS[split]
            is_repeated = stem in (*names[at - 1 : at], *names[at + 1 : at + 2])
            return names[:at] + [stem] * bool(stem and not is_repeated) + names[at + 1 :]
    return names


def stem_of(name: str) -> str:
    name = name.rpartition("/")[2].removesuffix(".gz")
    return name.rpartition(".")[0] or name
