"""Find the image that an annotation is about."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import takewhile

from tensorprep.errors import UsageError, some
from tensorprep.tasks.core.files.listing import File, stem_of
from tensorprep.tasks.sources.base.split_words import split_in_name, words_of
from tensorprep.tasks.sources.layouts.tree import IMAGE_WORDS

_ROLES = {
    *IMAGE_WORDS,
    "label",
    "labels",
    "annotation",
    "annotations",
    "annots",
    "txt",
    "xml",
    "xmls",
}
_PATHS_TRIED = 200


def named_alike(annotations: list[File], images: list[File]) -> dict[File, File]:
    """By image: labels/train/1.txt is about images/train/1.jpg, and not about images/val/1.jpg."""
    return _paired(annotations, images, _place) or _paired(annotations, images, lambda _: ())


def may_meet(one: str, other: str) -> bool:
    """Unless their folders name different splits, which may each number their files from 0."""
    return len({split_in_name(posixpath.dirname(path)) for path in (one, other)} - {None}) < 2


def _place(file: File) -> tuple[str, ...]:
    return tuple(word for word in words_of(posixpath.dirname(file.id)) if word not in _ROLES)


def _paired(
    annotations: list[File], images: list[File], place: Callable[[File], tuple[str, ...]]
) -> dict[File, File]:
    theirs, found = defaultdict(list), dict[File, File]()
    for image in images:
        theirs[place(image), stem_of(image.id).casefold()].append(image)
    for file in annotations:
        fitting = theirs.get((place(file), stem_of(file.id).casefold()), [])
        fitting = [image for image in fitting if may_meet(image.id, file.id)]
        fitting = [image for image in fitting if stem_of(image.id) == stem_of(file.id)] or fitting
        if len(fitting) > 1:
            raise unclear(file.id, [image.id for image in fitting])
        if fitting and found.setdefault(fitting[0], file) != file:
            raise unclear(fitting[0].id, [found[fitting[0]].id, file.id])
    return found


def unclear(one: str, several: Sequence[str]) -> UsageError:
    return UsageError(
        f"{one} goes with any of {some(several)}. Point at one folder, set the source's `root:` "
        "to that of the images, or list the others in `ignore:`."
    )


class Images:
    """Known by the ends of their paths."""

    def __init__(self, ids: Sequence[str]) -> None:
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for name in ids:
            self._by_stem[stem_of(name).casefold()].append(name)

    def nearest(self, path: str) -> str | None:
        """The one that shares the most of its end, with a suffix or without."""
        name, folders = posixpath.basename(path).casefold(), posixpath.dirname(path)
        fitting = self._by_stem.get(name) or self._by_stem.get(stem_of(name), [])
        shared = {own: _shared(posixpath.dirname(own), folders) for own in fitting}
        best = [own for own in shared if shared[own] == max(shared.values())]
        return best[0] if len(best) == 1 else None

    def listed_in(self, file: File, paths: Sequence[str]) -> list[str]:
        """Where each of a file's paths leads. All go one way, so that none gets a stand-in."""
        votes = Counter[tuple[str, str]]()
        for path in paths[:: len(paths) // _PATHS_TRIED + 1]:
            for own in self._by_stem.get(stem_of(path).casefold(), []):
                if may_meet(own, path) and (count := _shared(own, path)):
                    votes[_start(own, count), _start(path, count)] += 1
        ranks = {way: (_belongs(way[0], file), count) for way, count in votes.items()}
        best = [way for way in ranks if ranks[way] == max(ranks.values())] or [("", "")]
        if len({folder for folder, _ in best}) > 1:
            raise unclear(file.id, sorted({folder or "." for folder, _ in best}))
        folder, starts = best[0][0], [start for own, start in votes if own == best[0][0]]
        starts.sort(key=len, reverse=True)
        ends = (next((p[len(s) :] for s in starts if p.startswith(s)), p) for p in paths)
        return [self._spelled(folder + end) for end in ends]

    def _spelled(self, path: str) -> str:
        alike = self._by_stem.get(stem_of(path).casefold(), [])
        return (
            path
            if path in alike
            else next((n for n in alike if n.casefold() == path.casefold()), path)
        )


def _shared(one: str, other: str) -> int:
    """How many parts end both paths."""
    ends = (reversed(path.casefold().split("/")) for path in (one, other))
    return len([*takewhile(lambda pair: pair[0] == pair[1], zip(*ends, strict=False))])


def _start(path: str, less: int) -> str:
    return "".join(f"{part}/" for part in path.split("/")[:-less])


def _belongs(folder: str, file: File) -> int:
    """How surely a folder's name says that its images are those of a file."""
    split, own = split_in_name(folder), posixpath.dirname(file.id)
    is_alike = split is not None and split in (split_in_name(file.name), split_in_name(own))
    return is_alike + bool(own and folder.startswith(f"{own}/"))
