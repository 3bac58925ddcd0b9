"""Describe a store's datasets and versions, from the store alone."""

import json
from contextlib import suppress
from typing import Any

from tensorprep.errors import DamageError
from tensorprep.flows.explain.summary import dropped_rows
from tensorprep.flows.scrub import scrubbed, scrubbed_provenance
from tensorprep.storage.format import artifact
from tensorprep.storage.format.manifest import Manifest
from tensorprep.storage.format.names import LATEST, run_time
from tensorprep.storage.format.outputs import describe_form
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.index.locating import Entry
from tensorprep.storage.store import Store
from tensorprep.storage.upkeep.needs import artifacts_of

_LEFT_OUT = ("name", "version", "steps")


def list_datasets(store: Store) -> list[dict[str, Any]]:
    datasets = []
    complete = store.names()
    for name in store.all_names():
        failure = store.failure(name)
        if name not in complete:
            if failure or store.preview(name):
                datasets.append(
                    {"name": name, "versions": 0, "failure": failure} | _absence(store, name)
                )
            continue
        history = versions_of(store, name)
        try:
            run = store.find_run(name)
            used = artifacts_of(store, store.manifest(run.version)).values()
            size = sum(entry.size for entries in used for entry in entries)
        except DamageError as error:
            datasets.append({"name": name, "versions": len(history), "problem": str(error)})
            continue
        datasets.append(
            {"name": name, "version": run.version, "rows": run.summary["rows"], "bytes": size}
            | {"columns": list(run.steps), "versions": len(history), "last_run": _time(run)}
            | {"source": run.source, "failure": failure}
        )
    return datasets


def _absence(store: Store, name: str) -> dict[str, str]:
    only = f"only a preview, {name}@preview" if store.preview(name) else "no version yet"
    return {"problem": f"It has {only}."}


def describe(store: Store, name: str, wanted: str | None) -> dict[str, Any]:
    run = scrubbed(store.find_run(name, wanted), {})[0]
    manifest = store.manifest(run.version)
    columns = _columns(store, manifest)
    steps: dict[str, dict[str, Any]] = {}
    for step, record in run.steps.items():
        info, card = manifest.columns[step], record.model
        steps[step] = {"kind": record.kind, "input": record.input, "key": record.key}
        steps[step] |= {
            "inputs": record.references,
            "table": info.table or None,
            "params": record.settings | (info.rule or {}),
            "model": card.get("name"),
            "revision": card.get("commit"),
        }
        steps[step] |= {"kept": info.kept, "epochs": info.epochs} | columns[step]
    return (
        {"name": name, "version": run.version, "source": run.source}
        | {part: value for part, value in run.summary.items() if part not in _LEFT_OUT}
        | {"store": str(store.root), "steps": steps, "loaders": run.loaders}
        | {"dropped": dropped_rows(manifest.dropped())}
        | {"history": versions_of(store, name), "failure": store.failure(name)}
        | _provenance(store, name, run)
    )


def _provenance(store: Store, name: str, run: RunRecord) -> dict[str, Any]:
    try:
        found = json.loads(store.attached(name, run, "provenance") or "{}")
    except DamageError as error:
        return {"settings": None, "code": {}, "warnings": [*run.summary["warnings"], str(error)]}
    found = found and scrubbed_provenance(run, found)
    return {
        "settings": found.get("pipeline"),
        "folder": found.get("folder"),
        "code": found.get("code", {}),
    }


def versions_of(store: Store, name: str) -> list[dict[str, Any]]:
    """List a dataset's versions, newest first, each with the cause of its first run's work."""
    tags: dict[str, list[str]] = {}
    for tag in sorted(store.tags(name), key=lambda tag: tag != LATEST):
        with suppress(DamageError):
            if ref := store.ref(name, tag):
                tags.setdefault(ref.version, []).append(tag)
    history: dict[str, dict[str, Any]] = {}
    for run in (scrubbed(run, {})[0] for run in store.runs(name)):
        known = {"version": run.version, "tags": tags.get(run.version, []), "last_run": _time(run)}
        reasons = [step["reason"] for step in run.summary["steps"].values() if step["computed"]]
        first = {"created": _time(run), "rows": run.summary["rows"], "reason": "".join(reasons[:1])}
        history.setdefault(run.version, known).update(first)
    return list(history.values())


def _columns(store: Store, manifest: Manifest) -> dict[str, dict[str, Any]]:
    """Describe the stored files of each column. One that other versions share counts in full."""
    found = {}
    for name, entries in artifacts_of(store, manifest).items():
        info = manifest.columns[name]
        by_content = {entry.holds: entry for entry in entries if entry.step_key == info.key}
        rows, state = by_content.get("rows"), by_content.get(artifact.STATE)
        found[name] = {
            "form": describe_form(rows.layout or {}) if rows and info.kept else None,
            "files": len(entries),
            "bytes": sum(entry.size for entry in entries),
            "fitted": _fitted(store, state) if state and info.fitted and not info.rule else None,
        }
    return found


def _fitted(store: Store, entry: Entry) -> dict[str, Any]:
    state = artifact.read(store.catalog.folder / entry.name)
    fitted = {name: value for name, value in state.metadata.items() if name in ("rows", "features")}
    for name in ("mean", "std"):
        if (values := state.arrays.get(f"data.{name}")) is not None:
            fitted[name] = values.ravel().tolist()
    return fitted


def _time(run: RunRecord) -> str:
    return run_time(run.id).isoformat(timespec="seconds")
