"""Classes that the names of folders and files give."""

import re
from collections import Counter

from tensorprep.errors import counted, some
from tensorprep.storage.format.table import TRAIN
from tensorprep.tasks.core.files.listing import stem_of
from tensorprep.tasks.sources.base.names import other_words, splits_in_name, words_of
from tensorprep.tasks.sources.layouts.tree import FILLER_WORDS, IMAGE_WORDS, Folder, Tree

BY_FOLDERS = "the folders' names"

_UNLABELLED = re.compile(
    r"(^|[\W_])(un|no[nt]?[-_ ]?)(label(l?ed|s)?|sup(ervised)?)($|[\W_])", re.I
)

_PARTS = {*IMAGE_WORDS, "fold"}

_NO_CLASS = {*FILLER_WORDS, "part", "batch", "shard", "chunk", "embeddings", "features", "inputs"}

_WORDS_THEN_NUMBER = re.compile(r"(?P<label>\D*[^\W\d_])(?P<gap>[\W_]?)\d.*")
_OF_CAMERAS = {*FILLER_WORDS, "dsc", "dscf", "dscn", "frame", "p", "photo", "pxl", "screenshot"}


def label_by_folders(tree: Tree) -> None:
    """Read CLASS/*, as torchvision's ImageFolder does."""
    if tree.labels:
        return
    for folder in tree.folders:
        if folder.names:
            tree.labels |= dict.fromkeys(folder.files, folder.names[0])
            tree.labels_from = BY_FOLDERS


def find_unlabelled(tree: Tree) -> None:
    """Find folders without labels, such as unlabeled/ beside the classes, or test/unknown/."""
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


def drop_wrappers(tree: Tree) -> None:
    """Look past folders that only wrap the classes or the files, as archive/ and images/ do."""
    found: list[str] = []
    while not tree.labels and (wrapped := _wrapped(tree)):
        found += [folder.names.pop(0) for folder in wrapped]
    if found:
        names = some(dict.fromkeys(found))
        tree.notes.append(f"Folders that only wrap the data, and are no classes: {names}.")


def _wrapped(tree: Tree) -> list[Folder]:
    """Return the folders whose first name tells no rows apart."""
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
    """Return whether they have one name, or are numbered parts such as images_001."""
    names = {folder.names[0] for folder in folders}
    stems = {re.sub(r"\d+", " ", name) for name in names}
    return len(names) == 1 or (len(stems) == 1 and not _PARTS.isdisjoint(words_of(*stems)))


def _are_deep(folders: list[Folder]) -> bool:
    """Return whether the files lie further down, but for a few, such as a preview."""
    shallow = sum(len(folder.files) for folder in folders if len(folder.names) == 1)
    return 10 * shallow < sum(len(folder.files) for folder in folders)


def _is_filler(name: str) -> bool:
    words = other_words(name)
    if len(words) < len(words_of(name)):  # test/test1/ repeats its split
        words = tuple(word for word in words if not word.isdigit())
    return FILLER_WORDS.issuperset(words) and bool(words_of(name))


def label_by_files(tree: Tree) -> None:
    """Read a file with many rows for each class, such as cat.npy and dog.npy."""
    if tree.labels or tree.whole_files:
        return
    stems = {name: _without_split(stem_of(name)) for name in tree.files()}
    if len(set(stems.values())) > 1 and all(map(_is_class, stems.values())):
        tree.labels, tree.labels_from = stems, "the files' names"
        tree.notes.append("Each file is taken for a class. If it is none, set `label: none`.")


def _without_split(stem: str) -> str:
    return "_".join(other_words(stem)) if splits_in_name(stem) else stem


def _is_class(stem: str) -> bool:
    words = other_words(stem)
    is_numbered = any(map(str.isdigit, stem))
    return len("".join(words)) > 1 and not is_numbered and _NO_CLASS.isdisjoint(words)


def warn_of_labels_in_names(tree: Tree) -> None:
    """Point out names such as cat.1.jpg and dog.2.jpg, which may hold labels."""
    if len(set(tree.labels.values())) > 1 or tree.source.pattern or not tree.whole_files:
        return
    stems = [stem_of(name) for name in tree.files() if tree.splits.get(name, TRAIN) == TRAIN]
    matches = [found for stem in stems if (found := _WORDS_THEN_NUMBER.fullmatch(stem))]
    counts = Counter(found["label"] for found in matches)
    labels = [label for label in counts if not _OF_CAMERAS.issuperset(other_words(label))]
    named = sum(counts[label] for label in labels)
    if 1 < len(labels) <= named / 2 and named >= 0.9 * len(stems):
        tree.warnings.append(
            f"The files' names may hold labels ({some(labels)}), which are not used. Set the "
            f'source\'s `pattern: "{{label}}{matches[0]["gap"]}*"`, or `label: none`.'
        )
