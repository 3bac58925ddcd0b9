"""CLASS/*, as torchvision's ImageFolder reads it."""

from tensorprep.tasks.sources.layouts.tree import Tree

ORIGIN = "the folders' names"


def recognise(tree: Tree) -> None:
    if tree.labels:
        return
    for folder in tree.folders:
        if folder.names:
            tree.labels |= dict.fromkeys(folder.files, folder.names[0])
            tree.labels_from = ORIGIN
