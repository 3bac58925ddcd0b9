"""Folders that only wrap the classes or the files, as archive/ and images/ do."""

import re

from tensorprep.errors import some
from tensorprep.tasks.sources.base.split_words import other_words, words_of
from tensorprep.tasks.sources.layouts.tree import FILLER_WORDS, IMAGE_WORDS, Folder, Tree

_PARTS = {*IMAGE_WORDS, "fold"}


def recognise(tree: Tree) -> None:
    found: list[str] = []
    while not tree.labels and (wrapped := _wrapped(tree)):
        found += [folder.names.pop(0) for folder in wrapped]
    if found:
        names = some(dict.fromkeys(found))
        tree.notes.append(f"Folders that only wrap the data, and are no classes: {names}.")


def _wrapped(tree: Tree) -> list[Folder]:
    """The folders whose first name tells no rows apart."""
    splits = [[folder for folder in folders if folder.names] for folders in tree.by_split()]
    classes = {f.names[0] for folders in splits if not _are_alike(folders) for f in folders}
    branches = {
        (*(name for name in folder.names[1:] if not _is_filler(name)),) for folder in tree.folders
    }
    wrapped = []
    for folders in filter(_are_alike, splits):
        names = {folder.names[0] for folder in folders}
        if names & classes or any(map(tree.is_pinned, names)):
            continue
        holds_classes = len(branches - {()}) > 1 and _are_deep(folders)
        repeats_split = all(f.path.split("/").count(f.names[0]) > 1 for f in folders)
        if len(names) > 1 or holds_classes or repeats_split or all(map(_is_filler, names)):
            wrapped += folders
    return wrapped


def _are_alike(folders: list[Folder]) -> bool:
    """One name, or numbered parts such as images_001 and images_002."""
    names = {folder.names[0] for folder in folders}
    stems = {re.sub(r"\d+", " ", name) for name in names}
    return len(names) == 1 or (len(stems) == 1 and not _PARTS.isdisjoint(words_of(*stems)))


def _are_deep(folders: list[Folder]) -> bool:
    """Whether the files lie further down, but for a few, such as a preview."""
    shallow = sum(len(folder.files) for folder in folders if len(folder.names) == 1)
    return 10 * shallow < sum(len(folder.files) for folder in folders)


def _is_filler(name: str) -> bool:
    words = other_words(name)
    if len(words) < len(words_of(name)):  # test/test1/ repeats its split
        words = tuple(word for word in words if not word.isdigit())
    return FILLER_WORDS.issuperset(words) and bool(words_of(name))
