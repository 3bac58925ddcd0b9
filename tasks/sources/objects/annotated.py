"""Images with annotations, as the fields `image` and `objects`. Each format is a subclass."""

import posixpath
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from tensorprep.errors import NoDataError, UsageError, counted
from tensorprep.tasks.core.files.listing import File, stem_of
from tensorprep.tasks.core.files.walk import walk
from tensorprep.tasks.core.remarks import UNRELATED, Remarks
from tensorprep.tasks.core.samples import sample_keys
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.names import ignore_pattern
from tensorprep.tasks.sources.base.scan import Scan, with_fields
from tensorprep.tasks.sources.base.spec import AnnotationSpec
from tensorprep.tasks.sources.images import IMAGE_SUFFIXES, read_images
from tensorprep.tasks.sources.layouts.split_lists import (
    leave_out_unsplit,
    split_by_stated_lists,
    split_of_path,
)
from tensorprep.tasks.sources.layouts.splits import apply_pattern
from tensorprep.tasks.sources.layouts.tree import Tree
from tensorprep.tasks.sources.objects.entries import Entries, Entry
from tensorprep.tasks.sources.objects.finding import Images, named_alike
from tensorprep.tasks.sources.objects.hints import annotations_among
from tensorprep.tasks.sources.source import Claim, Evidence, Source


class AnnotatedSource(Source[AnnotationSpec]):
    """Images with annotations in one format. It is read only if `type:` names it.

    A format defines `entries`. If its files are not named after their images, it defines `find`.
    """

    settings, holds_many_rows = AnnotationSpec, False
    suffix: ClassVar[str]  # of its annotations' files
    wanted: ClassVar[str]  # those files, in words

    @staticmethod
    def entries(files: list[File], spec: AnnotationSpec, cache: PartCache) -> Entries:
        """Return the annotations in some files of this format."""
        raise NotImplementedError

    def find(self, images: list[File], others: list[File]) -> tuple[Entries, dict[str, Entry]]:
        """Return the annotations among the other files, and the entry of each image by its id."""
        pairs = named_alike([file for file in others if file.suffix == self.suffix], images)
        entries = self.entries([*pairs.values()], self.spec, self.cache)
        return entries, {image.id: entries.by_file[file][0] for image, file in pairs.items()}

    def claim(self) -> Claim | None:
        return self.claiming(self.listing.files if self.spec.type else (), Evidence.ASKED)

    def scan(self, claim: Claim) -> Scan:
        images, others = self._files()
        entries, by_image = self.find(images, others)
        if not (images and any(e.file and not e.about.problem for e in by_image.values())):
            self._require_this_format([*images, *others], has_rows=bool(images and by_image))
        entries.used |= {file.id for file, found in entries.by_file.items() if found}
        told = entries.used.union(*entries.passed_over.values())
        unused = sorted(file for file in others if file.id not in told)
        rows = self._sound_rows(by_image, {image.id for image in images}, entries)
        tree = self._arranged(rows, unused, entries.splits)
        kept = set(tree.files())
        shown = read_images([image for image in images if image.id in kept], self.spec, self.cache)
        objects = entries.scan({name: rows[name] for name in shown.ids})
        scan = with_fields({"image": shown, "objects": objects})
        scan.classes = objects.classes
        if tree.splits:
            scan.splits = np.array([tree.splits[name] for name in scan.ids], np.uint8)
        if tree.groups:
            scan.groups = sample_keys([tree.groups[name] for name in scan.ids])
        scan.meta = tree.captured_of(scan.ids)
        scan.absorb(tree)
        scan.pass_over(UNRELATED, (file.id for file in unused if file.id not in scan.used))
        if self.spec.root:
            paths, listed = {i.path for i in images}, self.listing.with_suffixes(IMAGE_SUFFIXES)
            scan.pass_over("outside the root", (f.id for f in listed if f.path not in paths))
        return scan

    def _files(self) -> tuple[list[File], list[File]]:
        """Return the images and the other files. A source of one file has its images near it."""
        spec, listed = self.spec, [*self.listing.files]
        near = listed
        if spec.root or not (self.listing.is_folder or spec.url):
            folder = spec.path.parent
            folder = folder.parent if folder.name.lower().startswith("annotation") else folder
            ignored = ignore_pattern(spec.ignore).fullmatch
            near = [file for file in walk(spec.root or folder).files if not ignored(file.id)]
            if not self.listing.is_folder:
                listed += [file for file in near if file.suffix == ".txt"]
        images = [file for file in near if file.suffix in IMAGE_SUFFIXES]
        return images, [file for file in listed if file.suffix not in IMAGE_SUFFIXES]

    def _require_this_format(self, files: list[File], *, has_rows: bool) -> None:
        """Stop if the files are of another format, or give not even rows to reject."""
        lack = f"The source {self.spec.place} has no images with {self.wanted}."
        if hint := annotations_among(files, other_than=self.name):
            raise NoDataError(f"{lack} {hint.warning}")
        if not has_rows:
            raise NoDataError(
                f"{lack} Point at the folder that has both, or set the source's `root:` to that "
                "of the images."
            )

    def _sound_rows(
        self, by_image: dict[str, Entry], images: set[str], remarks: Remarks
    ) -> dict[str, Entry]:
        """Return the entries that can be rows, and account for all other images."""
        rows, ignored = {}, ignore_pattern(self.spec.ignore).fullmatch
        broken = dict(self.listing.rejected)
        for name, entry in sorted(by_image.items()):
            place, problem = entry.file and entry.file.id, entry.about.problem or ""
            if name in images and not problem:
                rows[name] = entry
            elif name in images:
                remarks.rejected.append((name, f"in {place}, {problem}" if place else problem))
            elif not (ignored(name) or name in broken):
                remarks.rejected.append((name, f"{place} names it, but there is no such image"))
        if bare := sorted(images - by_image.keys()):
            remarks.pass_over("not annotated", bare)
            remarks.warnings.append(
                f"Not annotated, and not used: {counted(len(bare), 'image')}, such as {bare[0]}. "
                "Annotate them, if only as empty, or list them in the source's `ignore:`."
            )
        return rows

    def _arranged(self, rows: dict[str, Entry], others: list[File], stated: dict[str, int]) -> Tree:
        """Return the rows with their splits: from a pattern, from lists, or from any name."""
        if "{label}" in (self.spec.pattern or ""):
            raise UsageError("The objects give the classes. Write * for {label} in the `pattern:`.")
        apply_pattern(tree := Tree.of(rows, self.spec, others, self.cache))
        if not tree.splits:
            split_by_stated_lists(tree, stated, Images([*tree.files()]).nearest)
        kept = {name: rows[name] for name in tree.files()}
        for origin, named in () if tree.splits else _splits_in_names(kept, stated):
            if splits := {name: split for name, split in named.items() if split is not None}:
                tree.splits, tree.splits_from = splits, origin
                break
        leave_out_unsplit(tree, "split", "Put them in one, or list them")
        return tree


def _splits_in_names(
    rows: dict[str, Entry], stated: dict[str, int]
) -> Iterator[tuple[str, dict[str, int | None]]]:
    """Yield each origin that splits may have, the likeliest first, with the splits it gives."""
    ends = {f"/{posixpath.normpath(path).lstrip('./')}/": split for path, split in stated.items()}
    by_yaml = {n: next((ends[end] for end in ends if end in f"/{n}"), None) for n in rows}
    yield "the folders that the YAML file names", by_yaml
    yield "the subsets", {name: split_of_path(entry.about.subset) for name, entry in rows.items()}
    files = {name: entry.file.id if entry.file else "" for name, entry in rows.items()}
    shared = (n for n in rows if stem_of(files[n]).casefold() != stem_of(n).casefold())
    yield "the annotations' names", {name: split_of_path(stem_of(files[name])) for name in shared}
    yield "the images' folders", {name: split_of_path(posixpath.dirname(name)) for name in rows}
    yield "the annotations' folders", {n: split_of_path(posixpath.dirname(files[n])) for n in rows}
