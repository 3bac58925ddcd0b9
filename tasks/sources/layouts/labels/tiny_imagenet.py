"""val/val_annotations.txt, with a file's name and its class on each line."""

from tensorprep.tasks.core.files.text import read_text
from tensorprep.tasks.sources.layouts.tree import Tree


def recognise(tree: Tree) -> None:
    for file in () if tree.source.url else tree.others:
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
