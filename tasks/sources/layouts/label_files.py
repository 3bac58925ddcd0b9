"""Classes that other files give: a table, a list, or WebDataset's .cls files."""

import posixpath
from collections import Counter
from collections.abc import Sequence

from tensorprep.tasks.core.files.listing import ARCHIVE, SHARD, File
from tensorprep.tasks.core.files.opening import holder_of, read_file
from tensorprep.tasks.core.files.text import read_text
from tensorprep.tasks.core.files.walk import text_of
from tensorprep.tasks.sources.layouts.tree import Tree

_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def label_by_hub_metadata(tree: Tree) -> None:
    """Read the Hugging Face Hub's metadata.csv or .jsonl, with the columns file_name and label."""
    files = [file for file in tree.others if file.name.lower() in _NAMES]
    has_classes = files and len(set(tree.labels.values())) > 1
    if has_classes:  # then only a split without them needs it
        unlabelled = {name.partition("/")[0] for name in tree.files() if name not in tree.labels}
        files = [file for file in files if file.id.partition("/")[0] in unlabelled]
    if not files:
        return
    listed = {file: labels for file in files if (labels := _labels(file))}
    names = set(tree.files())
    if listed and all(not names.isdisjoint(labels) for labels in listed.values()):
        if not has_classes:
            tree.labels, tree.labels_from = {}, ""
        for file, labels in listed.items():
            tree.label_from(file, labels)
        tree.notes.append(f"The column 'label' of {next(iter(listed)).id} gives the classes.")


def _labels(file: File) -> dict[str, str]:
    from tensorprep.tasks.sources.columns.sidecar import classes_by_file

    folder = posixpath.dirname(file.id)
    return {
        posixpath.normpath(posixpath.join(folder, text_of(name).replace("\\", "/"))): label
        for name, label in classes_by_file(file).items()
    }


def label_by_val_annotations(tree: Tree) -> None:
    """Read Tiny ImageNet's val_annotations.txt, with a file's name and its class on each line."""
    for file in tree.others:
        if file.name != "val_annotations.txt":
            continue
        lines = (line.split() for line in read_text(file.path, None)[0].split("\n"))
        listed = {cells[0]: cells[1] for cells in lines if len(cells) > 1}
        folder = file.id.removesuffix(file.name)
        labels = {
            name: label
            for name in tree.files()
            if name.startswith(folder) and name not in tree.labels
            if (label := listed.get(name.rpartition("/")[2]))
        }
        if labels:
            tree.label_from(file, labels)


def label_by_cls_files(tree: Tree) -> None:
    """Read WebDataset's 0001.cls, which holds the class of 0001.jpg beside it in an archive."""
    files = _of_samples(tree, [file for file in tree.others if file.suffix == ".cls"])
    if tree.labels or not any(holder_of(file.path) != file.path for file in files.values()):
        return
    texts = dict(zip(files, tree.cache.read(_class_in, [*files.values()]), strict=True))
    tree.labels, tree.labels_from = {n: text for n, text in texts.items() if text}, "the .cls files"
    tree.used |= {file.id for file in files.values()}


def group_views(tree: Tree) -> None:
    """Keep 1.left.jpg and 1.right.jpg of a shard in one split, if 1.cls or 1.json is about both."""
    if tree.groups or not tree.others or not any(name.count(".") > 1 for name in tree.files()):
        return
    holders = ((file, holder_of(file.path)) for file in tree.others)
    packed = [(file, ARCHIVE.sub("", holder)) for file, holder in holders if holder != file.path]
    shared = _of_samples(
        tree, [f for f, stem in packed if f.suffix == ".cls" or SHARD.search(stem)]
    )
    counts = Counter(file.id for file in shared.values())
    views = {name: file.id for name, file in shared.items() if counts[file.id] > 1}
    if 2 * len(views) > len([*tree.files()]) and len({*views.values()}) > 1:
        tree.groups = {name: about.rpartition(".")[0] for name, about in views.items()}
        first = min(views)
        tree.notes.append(f"{first} shares its split with all that {views[first]} is about.")


def _of_samples(tree: Tree, others: Sequence[File]) -> dict[str, File]:
    """Return the file that is about each row: the one with the most of its name, up to a dot."""
    by_stem, found = {file.id.rpartition(".")[0]: file for file in others if file.suffix}, {}
    for name in tree.files() if by_stem else ():
        stem = name
        while "." in stem.rpartition("/")[2] and stem not in by_stem:
            stem = stem.rpartition(".")[0]
        if stem in by_stem:
            found[name] = by_stem[stem]
    return found


def _class_in(path: str) -> str:
    return read_file(path).decode(errors="replace").strip()
