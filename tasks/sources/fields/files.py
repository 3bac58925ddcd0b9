"""A folder in which each row has a file for each field."""

from collections import Counter

import numpy as np

from tensorprep.errors import UsageError
from tensorprep.storage.index.database import Index
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.walk import Listing
from tensorprep.tasks.core.remarks import Rejection
from tensorprep.tasks.sources.base.scan import Scan, with_fields
from tensorprep.tasks.sources.base.spec import ANNOTATIONS, PIXELS, SourceSpec
from tensorprep.tasks.sources.fields.pairing import matches, partners
from tensorprep.tasks.sources.kinds import KINDS, kind_of_suffix
from tensorprep.tasks.sources.layouts import read_layout


def scan_paired(source: SourceSpec, listing: Listing, index: Index) -> Scan:
    source.require_only_settings_for("files that pair up", {*PIXELS, *ANNOTATIONS, "pattern"})
    found = matches(
        {name: str(spec.files) for name, spec in source.fields.items()}, [*listing.files]
    )
    first, *others = found
    fitting = {match.file.id for own in found.values() for match in own}
    unrelated = [file for file in listing.files if file.id not in fitting]
    files: dict[str, list[File | None]] = {first: [match.file for match in found[first]]}
    files |= {name: partners(found[first], found[name], name) for name in others}
    scans = {name: _read(name, [*filter(None, files[name])], source, index) for name in found}
    layout = read_layout(scans[first].ids, source, unrelated)

    rows = [match.file.id for match in found[first]]
    places = {name: _places(name, rows, files[name], scans[name]) for name in found}
    ids, whole, rejected = [scans[first].ids[at] for at in layout.used], [], list[Rejection]()
    for at, row in enumerate(ids):
        if reason := next((p[row] for p in places.values() if isinstance(p[row], str)), None):
            rejected.append((row, str(reason)))
        else:
            whole.append(at)
    fields = {n: scans[n].take(np.array([places[n][ids[at]] for at in whole], int)) for n in found}
    for name in others:
        fields[name].rejected = []  # they are told as their rows' reasons
    scan = layout.take(whole).describe(with_fields(fields))
    of_objects = (name for own in fields.values() for name in own.classes)
    scan.classes = list(dict.fromkeys([*scan.classes, *of_objects]))
    scan.rejected += rejected
    scan.absorb(listing)
    used = {file.id for own in files.values() for file in own if file}
    scan.pass_over("paired with no row", sorted(fitting - used))
    return scan


def _read(name: str, files: list[File], source: SourceSpec, index: Index) -> Scan:
    suffix = Counter(file.suffix for file in files).most_common(1)[0][0]
    kind = source.fields[name].kind or kind_of_suffix(suffix)
    if kind not in KINDS:
        raise UsageError(
            f"Say how to read the field '{name}', such as {files[0].id}: give it `files:`, and "
            f"`as:` {', '.join(KINDS)}. A step of your own can read any file's bytes."
        )
    return KINDS[kind].read(files, source.for_field(name), index)


def _places(
    field: str, rows: list[str], files: list[File | None], scan: Scan
) -> dict[str, int | str]:
    """By row, where the field's scan has its file, or else why not."""
    known: dict[str, int | str] = {name: at for at, name in enumerate(scan.ids)}
    known |= {name: f"its {field}, {name}, is rejected: {why}" for name, why in scan.rejected}
    lacking = f"it has no {field}"
    pairs = zip(rows, files, strict=True)
    return {row: known.get(file.id, lacking) if file else lacking for row, file in pairs}
