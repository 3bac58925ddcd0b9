"""The user's own `pattern:`, such as "{label}_{group}_*.png"."""

from tensorprep.errors import UsageError, counted
from tensorprep.tasks.sources.base.split_words import SPLIT_OF_WORD
from tensorprep.tasks.sources.base.wildcards import path_pattern
from tensorprep.tasks.sources.layouts.tree import Tree


def recognise(tree: Tree) -> None:
    if not (given := tree.source.pattern) or not tree.folders:
        return
    pattern = path_pattern(given)
    matches = {name: found for name in tree.files() if (found := pattern.fullmatch(name))}
    if not matches:
        raise UsageError(
            f"The source's `pattern: {given}` fits none of its files, such as "
            f"{next(tree.files())}. It describes the end of a path, with * for any part of a name."
        )
    fields = {
        field: {name: found[field] for name, found in matches.items()}
        for field in pattern.groupindex
    }
    others = [name for name in tree.files() if name not in matches]
    if tree.splits and "label" in fields:  # a whole split may go without labels
        fitting = {tree.splits[name] for name in matches}
        others = [name for name in others if tree.splits[name] in fitting]
    if others:
        tree.leave_out("unlike the pattern", others)
        tree.warnings.append(
            f"The source's `pattern:` does not fit {counted(len(others), 'file')}, such as "
            f"{others[0]}. Widen it to use them, or list them in `ignore:`."
        )
    tree.groups = fields.get("group", {})
    if "label" in fields:
        tree.labels, tree.labels_from = fields["label"], f"the pattern {given}"
    if "split" in fields:
        tree.splits = {name: SPLIT_OF_WORD[word.lower()] for name, word in fields["split"].items()}
        tree.splits_from = f"the pattern {given}"
    for folder in tree.folders:  # a folder that gives the split or the group is not the class
        if found := matches.get(folder.files[0]):
            spans = [found.span(field) for field in fields]
            explained = {found.string.count("/", 0, start) for start, _ in spans}
            taken = {n for depth, n in enumerate(folder.path.split("/")) if depth in explained}
            folder.names = [name for name in folder.names if name not in taken]
