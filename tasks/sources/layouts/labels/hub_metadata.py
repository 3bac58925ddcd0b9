"""The Hugging Face Hub's metadata.csv or .jsonl, with the columns file_name and label."""

import posixpath
from pathlib import Path

from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.walk import text_of
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.layouts.tree import Tree

_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def recognise(tree: Tree) -> None:
    files = [file for file in tree.others if file.name.lower() in _NAMES]
    if has_classes := len(set(tree.labels.values())) > 1:  # then only a split without them needs it
        unlabelled = {name.partition("/")[0] for name in tree.files() if name not in tree.labels}
        files = [file for file in files if file.id.partition("/")[0] in unlabelled]
    if not files or tree.source.url:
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
        for name, label in classes_by_file(file, SourceSpec(path=Path(file.path))).items()
    }
