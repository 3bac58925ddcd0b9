"""Warn of train, val or test in a name that has given no split."""

from tensorprep.errors import counted
from tensorprep.storage.format.table import TRAIN
from tensorprep.tasks.sources.layouts.tree import Tree, stem_of
from tensorprep.tasks.sources.paths.split_words import splits_in_name


def recognise(tree: Tree) -> None:
    pinned = set().union(*map(splits_in_name, tree.source.classes or ()))
    named: dict[str, set[int]] = {}
    for folder in tree.folders:
        of_folder = splits_in_name("/".join(folder.names))
        for name in folder.files:
            own = splits_in_name(stem_of(name))
            # Within a split, a folder's name is a class's, such as test_tube.
            found = (own - of_folder if tree.splits else own | of_folder) - pinned
            if found and tree.splits.get(name, TRAIN) == TRAIN:
                named[name] = found
    held_out = [name for name, found in named.items() if TRAIN not in found]
    # If all rows are for training, it does no harm to split them anew.
    is_part = not tree.splits and len(named) < sum(len(folder.files) for folder in tree.folders)
    if strays := held_out or (list(named) if is_part else []):
        fate = "they are in train" if tree.splits else "they are split like all others"
        tree.warnings.append(
            f"A split's name is in the path of {counted(len(strays), 'file')}, such as "
            f"{strays[0]}, but {fate}. Put {{split}} in the source's `pattern:` to go by it, or "
            "list them in `ignore:`. If it names a class, list that in `classes:`."
        )
