"""Describe a store's datasets and versions, from the store alone."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np

from tensorprep.errors import DamageError
from tensorprep.flows.explain.summary import dropped_rows
from tensorprep.storage.format import artifact
from tensorprep.storage.format.names import LATEST, run_time
from tensorprep.storage.format.outputs import describe_form
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.format.version import Version
from tensorprep.storage.store import Store
from tensorprep.storage.upkeep.needs import needs_of

_LEFT_OUT = ("name", "version", "steps")


def list_datasets(store: Store) -> list[dict[str, Any]]:
    datasets = []
    for name in store.names():
        history = versions_of(store, name)
        try:
            run = store.find_run(name)
            size = sum(
                column["bytes"] for column in _columns(store, store.version(run.version)).values()
            )
        except DamageError as error:
            datasets.append({"name": name, "versions": len(history), "problem": str(error)})
            continue
        datasets.append(
            {"name": name, "version": run.version, "rows": run.summary["rows"], "bytes": size}
            | {"columns": list(run.steps), "versions": len(history), "last_run": _time(run)}
            | {"source": run.source}
        )
    return datasets


def describe(store: Store, name: str, wanted: str | None) -> dict[str, Any]:
    run = store.find_run(name, wanted)
    version = store.version(run.version)
    columns = _columns(store, version)
    steps: dict[str, dict[str, Any]] = {}
    for step, record in run.steps.items():
        info, card = version.columns[step], record.model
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
        | {"dropped": dropped_rows(version.dropped)}
        | {"history": versions_of(store, name)}
    )


def versions_of(store: Store, name: str) -> list[dict[str, Any]]:
    """Newest first, each with what its first run computed."""
    tags: dict[str, list[str]] = {}
    for tag in sorted(store.tags(name), key=lambda tag: tag != LATEST):
        with suppress(DamageError):
            if ref := store.ref(name, tag):
                tags.setdefault(ref.version, []).append(tag)
    history: dict[str, dict[str, Any]] = {}
    for run in store.runs(name):
        known = {"version": run.version, "tags": tags.get(run.version, []), "last_run": _time(run)}
        reasons = [step["reason"] for step in run.summary["steps"].values() if step["computed"]]
        first = {"created": _time(run), "rows": run.summary["rows"], "reason": "".join(reasons[:1])}
        history.setdefault(run.version, known).update(first)
    return list(history.values())


def _columns(store: Store, version: Version) -> dict[str, dict[str, Any]]:
    """What is stored of each. A file that other versions share counts in full."""
    found: dict[str, dict[str, Any]] = {
        name: {"form": None, "files": 0, "bytes": 0, "fitted": None} for name in version.columns
    }
    files: dict[str, dict[str, int]] = defaultdict(dict)
    for need in needs_of(version):
        column, entries = found[need.column], need.sound(store.catalog.entries(need.kind))
        if need.keys is not None:
            located = store.catalog.locate(need.kind, need.step_key, need.keys)
            entries = [located.entries[at] for at in np.unique(located.files).tolist() if at >= 0]
            if entries and not column["form"] and version.columns[need.column].kept:
                column["form"] = describe_form(entries[0].layout or {})
        elif entries and (info := version.columns[need.column]).fitted and not info.rule:
            state = artifact.read(store.catalog.folder / entries[0].name)
            known, arrays = state.metadata, state.arrays
            column["fitted"] = {n: known[n] for n in ("rows", "features") if n in known}
            for name in ("mean", "std"):
                if (values := arrays.get(f"data.{name}")) is not None:
                    column["fitted"][name] = values.ravel().tolist()
        own = files[need.column] = files[need.column] | {e.name: e.size for e in entries}
        column |= {"files": len(own), "bytes": sum(own.values())}
    return found


def _time(run: RunRecord) -> str:
    return run_time(run.id).isoformat(timespec="seconds")
