"""Find masks/ beside images/, or 1_mask.png beside 1.png. A mask is no row and no class."""

import re

from tensorprep.errors import counted
from tensorprep.tasks.core.files.listing import stem_of
from tensorprep.tasks.sources.base.names import other_words, splits_in_name, words_of
from tensorprep.tasks.sources.layouts.tree import FILLER_WORDS, IMAGE_WORDS, Tree

_WORD = r"masks?|labels?|annot(ations?)?|gt(fine|coarse)?|ground[-_ ]?truths?|segmentation[a-z]*"
_FOLDER = re.compile(rf"(?P<of>.*?)[-_ ]?({_WORD})|({_WORD})[-_ ].*", re.IGNORECASE)
_FILE = re.compile(r"(?P<of>.+)[-_.](mask|segmentation|seg|gt)(_\d+)?\.\w+", re.IGNORECASE)


def leave_out_masks(tree: Tree) -> None:
    """Take the files out that are masks of others."""
    if masks := [*_in_folders(tree), *_beside_images(tree)]:
        tree.leave_out("masks", masks := sorted(set(masks)))
        tree.warnings.append(
            f"Taken for masks, and not used: {counted(len(masks), 'file')}, such as {masks[0]}. "
            "Name them in the source's `fields:` as `mask`, or list them in `ignore:`, or their "
            "folder in `classes:` if it is a class."
        )


def _in_folders(tree: Tree) -> list[str]:
    children: dict[tuple[str, ...], set[str]] = {}
    for folder in tree.folders:
        for depth, name in enumerate(folder.names):
            children.setdefault(tuple(folder.names[:depth]), set()).add(name)
    places = set()
    for parent, names in children.items():
        matches = [found for name in names if (found := _FOLDER.fullmatch(name))]
        others = names - {found[0] for found in matches}
        images = [name for name in others if _says_images(name)] if matches else []
        for found in matches:
            # face_mask beside face_images is a class.
            is_pair = images and (_is_plain(found[0], _WORD) or any(map(_is_plain, images)))
            is_of_split = found["of"] in others and splits_in_name(found["of"])  # train_masks
            if (is_pair or is_of_split) and not tree.is_pinned(found[0]):
                places.add((*parent, found[0]))
    return [
        name
        for folder in tree.folders
        if any(tuple(folder.names[: depth + 1]) in places for depth in range(len(folder.names)))
        for name in folder.files
    ]


def _is_plain(name: str, besides: str = "") -> bool:
    words = other_words(re.sub(besides, "", name, flags=re.IGNORECASE))
    return all(word in FILLER_WORDS or word.isdigit() for word in words)


def _says_images(name: str) -> bool:
    if "mask" in name.lower():  # no_mask_images beside mask_images
        return False
    return not IMAGE_WORDS.isdisjoint(words_of(name)) or name.lower().startswith("leftimg")


def _beside_images(tree: Tree) -> list[str]:
    masks = []
    for folder in (folder for folder in tree.folders if folder.mentions(("mask", "seg", "gt"))):
        matches = [found for name in folder.files if (found := _FILE.fullmatch(name))]
        stems = set(map(stem_of, folder.files if matches else ()))
        paired = [found[0] for found in matches if found["of"].rpartition("/")[2] in stems]
        if 4 * len(paired) >= len(folder.files):  # one face_mask.jpg beside face.jpg is a photo
            masks += paired
    return masks
