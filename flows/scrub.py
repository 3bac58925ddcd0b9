"""Remove the secrets, and the code that no step reaches, which earlier releases have stored."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tensorprep.errors import DamageError, explained
from tensorprep.hiding import (
    hidden,
    secrets_in,
    with_hidden_arguments,
    without_known_secrets,
)
from tensorprep.storage.backend.files import Place, atomic_write, remove
from tensorprep.storage.format import artifact
from tensorprep.storage.format.names import PREVIEW
from tensorprep.storage.format.records import RunRecord, attachment_name, read_json, write_json
from tensorprep.storage.store import FAILURE, Store
from tensorprep.storage.upkeep.frozen import set_aside_records
from tensorprep.storage.writer import rewrite_settings
from tensorprep.tasks.code.excerpts import excerpts
from tensorprep.tasks.code.syntax import is_excerpt
from tensorprep.tasks.code.texts import Sources

_PROVENANCE = "provenance"


def scrub_store(store: Store) -> dict[str, Any]:
    """Rewrite the files that hold secrets or unused code. No key, value or version changes."""
    store.require_present()
    with store.lock():
        files = [path for name in store.all_names() for path in _scrub_dataset(store, name)]
    entries = (entry for of_step in store.catalog.by_step().values() for entry in of_step)
    paths = (store.catalog.folder / entry.name for entry in entries if not entry.problem)
    files += filter(_scrub_artifact, paths)
    return {"store": str(store.root), "files": [*map(str, files)]}


def scrubbed(run: RunRecord, files: dict[str, bytes]) -> tuple[RunRecord, dict[str, bytes]]:
    """Return a run's record and its attached files, as this release would have stored them."""
    steps = {
        n: replace(s, settings=with_hidden_arguments(s.settings)) for n, s in run.steps.items()
    }
    reasons = {
        name: step | {"reason": "its arguments changed"}
        for name, step in run.summary["steps"].items()
        if _tells_a_secret(run, step["reason"])
    }
    summary = run.summary | {"steps": run.summary["steps"] | reasons}
    attached, files = dict(run.attached), dict(files)
    if content := files.pop(attached.get(_PROVENANCE, ""), None):
        if (provenance := scrubbed_provenance(run, old := json.loads(content))) != old:
            content = json.dumps(provenance).encode()
        attached[_PROVENANCE] = attachment_name(content, "json")
        files[attached[_PROVENANCE]] = content
    return replace(run, steps=steps, summary=summary, attached=attached), files


def scrubbed_provenance(run: RunRecord, provenance: dict[str, Any]) -> dict[str, Any]:
    """Return the record of how a version was made, without secrets and unused code."""
    pipeline, code = provenance["pipeline"], provenance["code"]
    steps = {name: hidden(step) for name, step in pipeline["steps"].items()}
    if not all(map(is_excerpt, code.values())):
        places = [step.details.get("code") for step in run.steps.values()]
        code = excerpts(Sources(code).reaching([places, steps]))
    return provenance | {"pipeline": pipeline | {"steps": steps}, "code": code}


def _secrets_of(run: RunRecord) -> list[tuple[str, str]]:
    return [*secrets_in([step.settings.get("arguments") for step in run.steps.values()])]


def _tells_a_secret(run: RunRecord, text: str) -> bool:
    """Whether the text may quote a secret argument of the run, or a dict that holds one."""
    arguments = (
        item for s in run.steps.values() for item in s.settings.get("arguments", {}).items()
    )
    outer = (name for name, value in arguments if any(secrets_in(value, name)))
    return any(f"{name}: " in text for name in (*outer, *dict(_secrets_of(run))))


def _scrub_failure(store: Store, name: str, secrets: set[str]) -> list[Place]:
    if not (note := store.failure(name)):
        return []
    if (error := without_known_secrets(note["error"], secrets)) == note["error"]:
        return []
    write_json(path := store.run_path(name, FAILURE), note | {"error": error})
    return [path]


def _scrub_dataset(store: Store, name: str) -> list[Place]:
    records = [store.run_path(name, run_id) for run_id in (*store.run_ids(name), PREVIEW)]
    changed, in_use, secrets = [], set[str](), set[str]()
    for path in (*records, *set_aside_records(store, name).values()):
        if not (content := read_json(path)):
            continue
        old, files = RunRecord.from_json(content), {}
        for what, file in old.attached.items():
            with suppress(DamageError):  # gc takes those of a record that it has set aside
                files[file] = store.attached(name, old, what) or b""
        new, files = scrubbed(old, files)
        secrets.update(value for _, value in _secrets_of(old))
        in_use.update(new.attached.values())
        for file in files.keys() - old.attached.values():
            with atomic_write(path.parent / file) as written:
                written.write(files[file])
        if new != old:
            write_json(path, new.to_json())
            changed.append(path)
        for report, version in store.reports(name).items():
            if version == old.version and _tells_a_secret(old, report.read_bytes().decode()):
                remove(report)
                changed.append(report)
    for path in (path for path in store.attachments(name) if path.name not in in_use):
        remove(path)
        changed.append(path)
    return changed + _scrub_failure(store, name, secrets)


def _scrub_artifact(path: Place) -> bool:
    with explained(f"read {path}"), suppress(FileNotFoundError):  # gc has merged it
        settings = artifact.read(path, keys_only=True).metadata.get("params", {})
        if with_hidden_arguments(settings) != settings:
            rewrite_settings(path, with_hidden_arguments(settings))
            return True
    return False
