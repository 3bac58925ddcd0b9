"""Hand one version to another store: its own rows, and no others."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from tensorprep.errors import DamageError, UsageError, explained
from tensorprep.storage.answers.copying import copy_answers
from tensorprep.storage.backend.files import atomic_write
from tensorprep.storage.backend.scratch import joined, picked
from tensorprep.storage.format import artifact
from tensorprep.storage.format.names import LATEST, new_run_id
from tensorprep.storage.format.pages import paging_of
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.format.version import Version
from tensorprep.storage.index.locating import Entry
from tensorprep.storage.index.lookup import stored_rejections
from tensorprep.storage.index.traces import stored_traces
from tensorprep.storage.joins import firsts
from tensorprep.storage.keys import Keys, as_keys
from tensorprep.storage.leases import Lease, OpenVersion
from tensorprep.storage.store import Store
from tensorprep.storage.upkeep.needs import Need, needs_of
from tensorprep.storage.upkeep.parts import cover

# It takes the secrets out of a record and its attached files, if an earlier release stored some.
Scrub: TypeAlias = Callable[[RunRecord, dict[str, bytes]], tuple[RunRecord, dict[str, bytes]]]

_TRIES = 3  # gc may be merging the files that are read


def copy_version(
    source: Store, name: str, wanted: str, target: Store, new_name: str | None, scrubbed: Scrub
) -> dict[str, Any]:
    """Copy a version to another store. It becomes the latest there once all of it has arrived."""
    run, copy_name = source.find_run(name, wanted), new_name or name
    if run.is_preview:
        raise UsageError("A preview is no version to copy. Run without --limit first.")
    if (str(source.root), name) == (str(target.root), copy_name):
        raise UsageError(f"'{name}' is in {target.root} already. Name another store.")
    if target.ref(copy_name) and not new_name:
        _require_same_dataset(run, target, name)
    if any(r.version == run.version and r.has_other_meta(run.meta) for r in target.runs(copy_name)):
        raise UsageError(
            f"{copy_name}@{run.version} has other metadata in {target.root}, and a version never "
            "changes. Copy it under another name with --name."
        )
    tag = wanted if wanted != LATEST and wanted in source.tags(name) else None
    if tag and (taken := target.ref(copy_name, tag)) and taken.version != run.version:
        raise UsageError(
            f"{copy_name}@{tag} is {taken.version} in {target.root}. Delete that tag there, or "
            f"copy {name}@{run.version}."
        )
    _claim = OpenVersion(source, name, run.version)
    paging = paging_of(version := source.version(run.version))
    attachments = {f: source.attached(name, run, what) or b"" for what, f in run.attached.items()}
    run, attachments = scrubbed(run, attachments)
    _require_same_values(version, source, target)
    target.create([source.root if isinstance(source.root, Path) else None])
    target.raise_format()
    with Lease(target) as lease:
        steps = [column.key for column in version.columns.values()]
        lease.hold([key for step in steps for key in artifact.held_keys(step)])
        lease.hold([version.id, *attachments, *(paging.pages if paging else ())])
        written = []
        for column, step in ((c, s) for c, s in run.steps.items() if "answers" in s.details):
            lease.hold([step.details["answers"]])
            written += copy_answers(
                column, step, _asking_rows(version, column, source), source, target
            )
        _copy_probes(version, source, target)
        written += [entry for need in needs_of(version) for entry in _meet(need, source, target)]
        for key in map(artifact.rejections_key, steps):  # or a run there would try those rows again
            written += _whole_files(source, target, artifact.REJECTED, key, "rows")
        target.add_version(version, paging, None)
        lease.require_unbroken()
        summary = run.summary | {"name": copy_name, "store": str(target.root)}
        summary.pop("report", None)
        target.commit(copy_name, replace(run, id=new_run_id(), summary=summary), attachments)
    if tag:
        target.set_tag(copy_name, run.version, tag)
    done = {"name": copy_name, "version": run.version, "store": str(target.root)}
    return done | {"files": len(written), "bytes": sum(entry.size for entry in written)}


def _asking_rows(version: Version, column: str, store: Store) -> Keys:
    """Return the keys by which an external step's answers know the version's rows."""
    step = version.columns[column]
    held = [n.keys for n in needs_of(version) if n.column == column and n.keys is not None]
    others = (
        *stored_traces(store.catalog, step.kind, step.key),
        *stored_rejections(store.catalog, step.key),
    )
    return joined([as_keys(others), *held])


def _require_same_dataset(run: RunRecord, target: Store, name: str) -> None:
    if (other := target.find_run(name).source) != run.source:
        raise UsageError(
            f"The name '{name}' belongs to {other} in {target.root}. Choose another with --name, "
            f"or pass --name {name} to give it to this version."
        )


def _require_same_values(version: Version, source: Store, target: Store) -> None:
    """Refuse a copy if other library versions gave the target other values under a key."""
    for column in version.columns.values():
        ours, theirs = (store.probes.get(column.key) for store in (source, target))
        if not (ours and ours.reading and theirs and theirs.reading):
            continue
        if ours.specimen == theirs.specimen and not ours.reading.agrees_with(theirs.reading):
            changes = theirs.changes(ours.agreeing[0]) if ours.agreeing else ""
            raise UsageError(
                f"{target.root} holds other values of '{column.name}', which other libraries "
                f"made ({changes}). Copy to a new store, or run the pipeline on that one."
            )


def _copy_probes(version: Version, source: Store, target: Store) -> None:
    """Copy the probes of the version's steps, and those that lead to a step's generation.

    A probe that does not cover the target's own rows loses its `agreeing` libraries, so that the
    next run examines those rows.
    """
    kinds = {column.key: column.kind for column in version.columns.values()}
    for key in source.probes.stamps().keys() | kinds.keys():
        ours, theirs = source.probes.get(key), target.probes.get(key)
        if key in kinds and not ours and theirs:
            target.probes.put(key, replace(theirs, agreeing=[]))
        elif ours and not theirs and (key in kinds or ours.differing or ours.is_outdated):
            has_rows = key in kinds and target.catalog.entries(kinds[key], key)
            target.probes.put(
                key, replace(ours, agreeing=[]) if has_rows or key not in kinds else ours
            )


def _meet(need: Need, source: Store, target: Store) -> list[Entry]:
    from tensorprep.storage.upkeep.merge import merge  # imports torch

    address, written = (need.kind, need.step_key), list[Entry]()
    for _ in range(_TRIES + 1):
        if need.is_met(target.catalog, target.catalog.entries(*address)):
            return written
        if need.keys is None:
            written += _whole_files(source, target, *address, artifact.STATE)
            continue
        keys = picked(need.keys, target.catalog.locate(*address, need.keys).is_missing)
        parts = cover(
            source.catalog, source.catalog.entries(*address), picked(keys, firsts(keys)), set()
        )
        written += merge(source, parts or [], target)
    raise DamageError(
        f"Some of '{need.column}' is damaged or missing in {source.root}. "
        "Run the dataset's pipeline again, and then copy it."
    )


def _whole_files(source: Store, target: Store, kind: str, key: str, holds: str) -> list[Entry]:
    present = {entry.name.rpartition("/")[2] for entry in target.catalog.sound(kind, key, holds)}
    written = []
    for old in (source.catalog.folder / e.name for e in source.catalog.sound(kind, key, holds)):
        if old.name not in present:
            with explained(f"read {old}"), artifact.rebuildable(old):
                artifact.parse_whole(old, content := old.read_bytes())
            with atomic_write(new := target.catalog.path(kind, key, old.stem)) as file:
                file.write(content)
            written.append(target.catalog.add(new))
    return written
