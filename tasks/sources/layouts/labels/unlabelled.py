"""A folder of rows without labels, such as unlabeled/ beside the classes, or test/unknown/."""

import re

from tensorprep.errors import counted, some
from tensorprep.storage.format.table import TRAIN
from tensorprep.tasks.sources.layouts.tree import Folder, Tree

_UNLABELLED = re.compile(
    r"(^|[\W_])(un|no[nt]?[-_ ]?)(label(l?ed|s)?|sup(ervised)?)($|[\W_])", re.I
)


def recognise(tree: Tree) -> None:
    if tree.labels:
        return
    trained = {name for f in tree.folders if f.split in (TRAIN, None) for name in f.names}
    for folders in tree.by_split():
        found = [folder for folder in folders if _is_unlabelled(tree, folder)]
        is_unknown = "unknown" not in trained and all(f.names[-1:] == ["unknown"] for f in folders)
        if len(found) == len(folders) or (is_unknown and not tree.is_pinned("unknown")):
            for folder in folders:
                folder.names = []
            tree.notes.append(f"The folder {folders[0].path} is no class; its rows have no label.")
        elif len(folders) == 2 and found and "unlabel" not in found[0].path.lower():
            continue  # supervised beside unsupervised are two classes
        elif names := [name for folder in found for name in folder.files]:
            tree.leave_out("unlabelled", names)
            tree.warnings.append(
                f"Unlabelled, and not used: {some(folder.path for folder in found)} "
                f"({counted(len(names), 'file')}). `label: none` reads all rows without labels. "
                "Or list the folder in the source's `ignore:`, or in `classes:` if it is one."
            )


def _is_unlabelled(tree: Tree, folder: Folder) -> bool:
    return any(_UNLABELLED.search(name) and not tree.is_pinned(name) for name in folder.names)
