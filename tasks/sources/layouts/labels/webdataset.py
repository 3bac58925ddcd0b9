"""WebDataset's 0001.cls beside 0001.jpg, in an archive, which holds that row's class."""

import os

from tensorprep.errors import explained
from tensorprep.tasks.core.files.opening import read_file
from tensorprep.tasks.core.remarks import UNRELATED
from tensorprep.tasks.sources.layouts.tree import Tree


def recognise(tree: Tree) -> None:
    files = {_sample(file.id): file for file in tree.others if file.suffix == ".cls"}
    own = {name: files[_sample(name)] for name in tree.files() if _sample(name) in files}
    if tree.labels or tree.source.url or not own or os.path.isfile(next(iter(own.values())).path):
        return
    with explained(f"read {tree.source.path}"):
        texts = {name: read_file(file.path).decode(errors="replace") for name, file in own.items()}
    tree.labels = {name: text.strip() for name, text in texts.items() if text.strip()}
    tree.labels_from, used = "the .cls files", {file.id for file in own.values()}
    tree.passed_over[UNRELATED] = [name for name in tree.passed_over[UNRELATED] if name not in used]


def _sample(name: str) -> str:
    """Its path up to the first dot of its name."""
    folder, _, name = name.rpartition("/")
    return f"{folder}/{name.partition('.')[0]}"
