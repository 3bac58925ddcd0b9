"""Find the image that an annotation is about."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import takewhile

from tensorprep.errors import UsageError, some
from tensorprep.tasks.core.files.listing import File, stem_of, suffix_of
from tensorprep.tasks.core.files.walk import text_of
from tensorprep.tasks.sources.base.names import split_in_name, words_of
from tensorprep.tasks.sources.images import IMAGE_SUFFIXES
from tensorprep.tasks.sources.layouts.tree import IMAGE_WORDS
from tensorprep.tasks.sources.objects.entries import Entries, Entry

# Words that say what a folder holds, and not which part of the set.
_ROLES = {*IMAGE_WORDS, "label", "labels", "annotation", "annotations", "annots"}
_ROLES |= {"txt", "xml", "xmls"}
_PATHS_TRIED = 200


def named_alike(annotations: list[File], images: list[File]) -> dict[File, File]:
    """Return each image's file: labels/train/1.txt for images/train/1.jpg, not for val/1.jpg."""
    return _paired(annotations, images, _place) or _paired(annotations, images, lambda _: ())


def named_in(
    entries: Entries, images: Sequence[str], *, may_lack_suffixes: bool = False
) -> dict[str, Entry]:
    """Return each entry by the id of the image that it names, whether or not that exists."""
    found, by_subset = dict[str, Entry](), dict[str, Images]()
    for file, listed in entries.by_file.items():
        for subset in dict.fromkeys(entry.about.subset for entry in listed):
            if subset not in by_subset:  # CVAT gives each subset a folder, if there are several
                inside = [name for name in images if f"/{subset}/" in f"/{name}"]
                by_subset[subset] = Images(inside or images)
            known, members = by_subset[subset], [e for e in listed if e.about.subset == subset]
            paths = [entry.about.image for entry in members]
            paths = [*map(known.with_suffix, paths)] if may_lack_suffixes else paths
            for name, entry in zip(known.listed_in(file, paths), members, strict=True):
                if (first := found.setdefault(name, entry)) is not entry and first.file:
                    raise _unclear(name, [f"the entries in {first.file.id}", file.id])
    return found


def image_path(written: object) -> str:
    """Return a path as annotations have it, spelled like an id."""
    return text_of(str(written).strip()).replace("\\", "/")


def may_meet(one: str, other: str) -> bool:
    """Return false for paths in the folders of different splits, which may both count from 0."""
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
            raise _unclear(file.id, [image.id for image in fitting])
        if fitting and found.setdefault(fitting[0], file) != file:
            raise _unclear(fitting[0].id, [found[fitting[0]].id, file.id])
    return found


def _unclear(one: str, several: Sequence[str]) -> UsageError:
    return UsageError(
        f"{one} goes with any of {some(several)}. Point at one folder, set the source's `root:` "
        "to that of the images, or list the others in `ignore:`."
    )


class Images:
    """The ids of images, which are looked up by the ends of their paths."""

    def __init__(self, ids: Sequence[str]) -> None:
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for name in ids:
            self._by_stem[stem_of(name).casefold()].append(name)

    def nearest(self, path: str) -> list[str]:
        """Return the image that shares the most of the path's end, or none if several do."""
        name, folders = posixpath.basename(path).casefold(), posixpath.dirname(path)
        fitting = self._by_stem.get(name) or self._alike(name)
        shared = {image: _shared(posixpath.dirname(image), folders) for image in fitting}
        best = [image for image in shared if shared[image] == max(shared.values())]
        return best if len(best) == 1 else []

    def with_suffix(self, path: str) -> str:
        """Return the path with its image's suffix, if it lacks that, as a video's frames do."""
        fitting = self._by_stem.get(posixpath.basename(path).casefold(), [])
        suffixes = {suffix_of(image) for image in fitting}
        is_bare = len(suffixes) == 1 and suffix_of(path) not in IMAGE_SUFFIXES
        return path + suffixes.pop() if is_bare else path

    def listed_in(self, file: File, paths: Sequence[str]) -> list[str]:
        """Return the id that each of a file's paths means.

        All are sought in the same folder, so that a missing image gets no stand-in from another.
        """
        votes = Counter[tuple[str, str]]()  # for a folder, and the start of a path that means it
        for path in paths[:: len(paths) // _PATHS_TRIED + 1]:
            for image in self._alike(path):
                if may_meet(image, path) and (count := _shared(image, path)):
                    votes[_start(image, count), _start(path, count)] += 1
        ranks = {way: (_belongs(way[0], file), count) for way, count in votes.items()}
        best = [way for way in ranks if ranks[way] == max(ranks.values())] or [("", "")]
        if len({folder for folder, _ in best}) > 1:
            raise _unclear(file.id, sorted({folder or "." for folder, _ in best}))
        folder, starts = best[0][0], [start for other, start in votes if other == best[0][0]]
        starts.sort(key=len, reverse=True)
        ends = (next((p[len(s) :] for s in starts if p.startswith(s)), p) for p in paths)
        return [self._spelled(folder + end) for end in ends]

    def _alike(self, path: str) -> list[str]:
        return self._by_stem.get(stem_of(path).casefold(), [])

    def _spelled(self, path: str) -> str:
        """Return the path in the case that the image's id has."""
        same = [image for image in self._alike(path) if image.casefold() == path.casefold()]
        return same[0] if same and path not in same else path


def _shared(one: str, other: str) -> int:
    """Return how many parts end both paths."""
    ends = (reversed(path.casefold().split("/")) for path in (one, other))
    return len([*takewhile(lambda pair: pair[0] == pair[1], zip(*ends, strict=False))])


def _start(path: str, less: int) -> str:
    return "".join(f"{part}/" for part in path.split("/")[:-less])


def _belongs(folder: str, file: File) -> int:
    """Return how surely a folder's name says that its images are those of a file."""
    split, home = split_in_name(folder), posixpath.dirname(file.id)
    is_alike = split is not None and split in (split_in_name(file.name), split_in_name(home))
    return is_alike + bool(home and folder.startswith(f"{home}/"))
