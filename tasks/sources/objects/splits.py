"""The splits of annotated images: from a pattern, from lists, or from any name that says one."""

import posixpath
from collections.abc import Iterator

from tensorprep.errors import UsageError, counted, some
from tensorprep.storage.format.table import TRAIN
from tensorprep.tasks.sources.base.encodings import read_text
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.base.split_words import other_words, split_in_name, splits_in_name
from tensorprep.tasks.sources.base.walk import File
from tensorprep.tasks.sources.layouts import pattern
from tensorprep.tasks.sources.layouts.split_lists import LIST_WORDS
from tensorprep.tasks.sources.layouts.tree import Tree, stem_of
from tensorprep.tasks.sources.objects.finding import Images


def arranged(
    rows: dict[str, File | None], others: list[File], stated: dict[str, int], source: SourceSpec
) -> Tree:
    """`rows` has each image's file of annotations, and `stated` the splits of folders or lists."""
    if "{label}" in (source.pattern or ""):
        raise UsageError("The objects give the classes. Write * for {label} in the `pattern:`.")
    pattern.recognise(tree := Tree.of(rows, source, others))
    if not tree.splits:
        _from_lists(tree, stated)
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


def _from_lists(tree: Tree, stated: dict[str, int]) -> None:
    by_name = {posixpath.basename(path): split for path, split in stated.items()}
    lists = {}
    for file in (file for file in tree.others if file.suffix == ".txt"):
        words = (word for word in other_words(stem_of(file.id)) if not word.isdigit())
        if file.name in by_name or (splits_in_name(file.name) and LIST_WORDS.issuperset(words)):
            lists[file] = (
                {by_name[file.name]} if file.name in by_name else splits_in_name(file.name)
            )
    # Pascal VOC has lists for other tasks too, and trainval beside train and val.
    lists = {f: own for f, own in lists.items() if "/main/" in f"/{f.id.lower()}"} or lists
    images, twice = Images([*tree.files()]), set()
    for file in sorted(lists, key=lambda file: (len(lists[file]), min(lists[file]))):
        lines = filter(
            None, map(str.strip, read_text(file.path, None)[0].replace("\\", "/").split("\n"))
        )
        for name in filter(
            None, (images.nearest(n) or images.nearest(n.split()[0]) for n in lines)
        ):
            if tree.splits.setdefault(name, min(lists[file])) not in lists[file]:
                twice.add(name)
    if tree.splits:
        tree.splits_from = f"the lists {some(file.id for file in lists)}"
        for file in lists:
            tree.make_use_of(file)
    if twice:
        tree.warnings.append(
            f"In the lists of two splits, and used for the first: {some(sorted(twice), 3)}."
        )


def _from_names(
    tree: Tree, rows: dict[str, File | None], stated: dict[str, int]
) -> Iterator[tuple[str, dict[str, int | None]]]:
    """The likeliest origins first."""
    folders = {
        f"/{posixpath.normpath(path).lstrip('./')}/": split for path, split in stated.items()
    }
    files = {name: file.id if (file := rows[name]) else "" for name in tree.files()}
    yield (
        "the folders that the YAML file names",
        {n: next((s for f, s in folders.items() if f in f"/{n}"), None) for n in files},
    )
    shared = {
        n: path for n, path in files.items() if stem_of(path).casefold() != stem_of(n).casefold()
    }
    yield "the annotations' names", {n: _split(stem_of(path)) for n, path in shared.items()}
    for origin, paths in {
        "images'": dict(zip(files, files, strict=True)),
        "annotations'": files,
    }.items():
        yield f"the {origin} folders", {n: _split(posixpath.dirname(p)) for n, p in paths.items()}


def _split(path: str) -> int | None:
    """Of its last part that names one; trainval is for training."""
    for name in reversed(path.split("/")):
        if splits := splits_in_name(name):
            return TRAIN if TRAIN in splits else split_in_name(name)
    return None
