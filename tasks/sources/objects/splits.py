"""The splits of annotated images: from a pattern, from lists, or from any name that says one."""

import posixpath
from collections.abc import Iterator

from tensorprep.errors import UsageError, counted, some
from tensorprep.storage.format.table import TRAIN
from tensorprep.tasks.core.files.listing import File, stem_of
from tensorprep.tasks.core.files.text import read_text
from tensorprep.tasks.sources.base.spec import AnnotationSpec
from tensorprep.tasks.sources.base.split_words import other_words, split_in_name, splits_in_name
from tensorprep.tasks.sources.layouts.split_lists import LIST_WORDS, in_two_lists
from tensorprep.tasks.sources.layouts.splits import apply_pattern
from tensorprep.tasks.sources.layouts.tree import Tree
from tensorprep.tasks.sources.objects.finding import Images


def arranged(
    rows: dict[str, File | None], others: list[File], stated: dict[str, int], source: AnnotationSpec
) -> Tree:
    """`rows` has each image's file of annotations, and `stated` the splits of folders or lists."""
    if "{label}" in (source.pattern or ""):
        raise UsageError("The objects give the classes. Write * for {label} in the `pattern:`.")
    apply_pattern(tree := Tree.of(rows, source, others))
    if not tree.splits:
        _from_lists(tree, _lists(others, stated))
    for origin, splits in () if tree.splits else _from_names(tree, rows, stated):
        if splits := {name: split for name, split in splits.items() if split is not None}:
            tree.splits, tree.splits_from = splits, origin
            break
    if tree.splits and (unlisted := [name for name in tree.files() if name not in tree.splits]):
        tree.leave_out("in no split", unlisted)
        tree.warnings.append(
            f"In no split, and not used: {counted(len(unlisted), 'image')}, such as {unlisted[0]}. "
            "Put them in one, or list them in the source's `ignore:`."
        )
    return tree


def _lists(files: list[File], stated: dict[str, int]) -> dict[File, set[int]]:
    """Each with its splits; trainval.txt comes after train.txt and val.txt."""
    by_name, lists = {posixpath.basename(path): {split} for path, split in stated.items()}, {}
    for file in (file for file in files if file.suffix == ".txt"):
        words = (word for word in other_words(stem_of(file.id)) if not word.isdigit())
        own = splits_in_name(file.name) if LIST_WORDS.issuperset(words) else set()
        if splits := by_name.get(file.name, own):
            lists[file] = splits
    # Pascal VOC has lists for other tasks too.
    lists = {f: own for f, own in lists.items() if "/main/" in f"/{f.id.lower()}"} or lists
    return dict(sorted(lists.items(), key=lambda item: (len(item[1]), min(item[1]))))


def _from_lists(tree: Tree, lists: dict[File, set[int]]) -> None:
    images, twice = Images([*tree.files()]), dict[str, str]()
    for file, splits in lists.items():
        lines = read_text(file.path, None)[0].replace("\\", "/").split("\n")
        for line in filter(None, map(str.strip, lines)):
            name = images.nearest(line) or images.nearest(line.split()[0])  # a label may follow
            if name and tree.splits.setdefault(name, min(splits)) not in splits:
                twice[name] = in_two_lists(file)
    if tree.splits:
        tree.splits_from = f"the lists {some(file.id for file in lists)}"
        tree.used |= {file.id for file in lists}
    tree.remove(twice)
    tree.rejected += twice.items()


def _from_names(
    tree: Tree, rows: dict[str, File | None], stated: dict[str, int]
) -> Iterator[tuple[str, dict[str, int | None]]]:
    """The likeliest origins first."""
    ends = {f"/{posixpath.normpath(path).lstrip('./')}/": split for path, split in stated.items()}
    files = {name: file.id if (file := rows[name]) else "" for name in tree.files()}
    by_yaml = {n: next((ends[end] for end in ends if end in f"/{n}"), None) for n in files}
    yield "the folders that the YAML file names", by_yaml
    stems = {name: stem_of(path).casefold() for name, path in files.items()}
    shared = (name for name in files if stems[name] != stem_of(name).casefold())
    yield "the annotations' names", {name: _split(stem_of(files[name])) for name in shared}
    yield "the images' folders", {name: _split(posixpath.dirname(name)) for name in files}
    yield "the annotations' folders", {n: _split(posixpath.dirname(files[n])) for n in files}


def _split(path: str) -> int | None:
    """Of its last part that names one; trainval is for training."""
    for name in reversed(path.split("/")):
        if splits := splits_in_name(name):
            return TRAIN if TRAIN in splits else split_in_name(name)
    return None
