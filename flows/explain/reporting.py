"""Make a version's report, and keep it in the store for the runs that ask for one."""

from contextlib import suppress
from typing import Any, TypeAlias

from tensorprep.errors import DamageError, counted
from tensorprep.flows.explain.diff import compare, previous_run
from tensorprep.flows.spec.job import Job
from tensorprep.storage.backend.files import atomic_write, stamp_of
from tensorprep.storage.format.records import RunRecord, read_json, write_json
from tensorprep.storage.keys import digest
from tensorprep.storage.store import Store
from tensorprep.version import __version__

Report: TypeAlias = dict[str, Any]

_FROM_THE_RUN = ("name", "version", "rows", "splits", "classes", "rejected")


def make_report(store: Store, name: str, run: RunRecord) -> tuple[Report, bytes]:
    """Return a version's findings as JSON, and the HTML page that shows them."""
    from tensorprep.tasks.data.data import Data
    from tensorprep.tasks.report.findings import Findings
    from tensorprep.tasks.report.metadata import summarised
    from tensorprep.tasks.report.page import render

    previous = previous_run(store, name, run)
    previous = previous if previous and store.has_version(previous.version) else None
    findings = Findings(
        Data(store, name, run), store.version(previous.version).rows.keys if previous else None
    )
    report = {part: run.summary[part] for part in _FROM_THE_RUN} | findings.as_json()
    report["metadata"] = summarised(findings.data)
    report["changes"] = compare(store, name, previous, run) if previous else None
    return report, render(findings, report).encode(errors="replace")


def stored_report(store: Store, name: str, run: RunRecord) -> Report | None:
    """Return the stored report of the run's version, or None if it is missing or out of date."""
    page = store.report_path(name, run.version, "html")
    with suppress(DamageError):
        stored = read_json(store.report_path(name, run.version, "json"))
        if (
            stored
            and stored["key"] == _key(store, name, run)
            and stored["bytes"] == (stamp_of(page) or [0])[0]
        ):
            return dict(stored["report"], path=str(page))
    return None


def store_report(store: Store, name: str, run: RunRecord) -> None:
    report, page = make_report(store, name, run)
    with atomic_write(store.report_path(name, run.version, "html")) as file:
        file.write(page)
    stored = {"key": _key(store, name, run), "bytes": len(page), "report": report}
    write_json(store.report_path(name, run.version, "json"), stored)


def with_stored_report(job: Job, run: RunRecord) -> RunRecord:
    """Add the report's path and headlines to the run's summary, if the pipeline asks for one."""
    if report := job.pipeline.report and stored_report(job.store, job.name, run):
        run.summary["report"] = {"path": report["path"], "headlines": headlines(report)}
    return run


def headlines(report: Report) -> list[str]:
    lines = ["No duplicates were found."]
    if groups := len(report["duplicates"]):
        leaks, conflicts = len(report["leaks"]), len(report["label_conflicts"])
        lines = [
            f"{counted(groups, 'group')} of duplicates: {leaks:,} across splits, "
            f"{conflicts:,} with different labels."
        ]
    if suspects := report["suspect_labels"]:
        lines.append(f"{counted(len(suspects), 'label')} to check, first that of {suspects[0]}.")
    lines += [
        f"Linear probe on {n}: {p['metric']} {p['score']:.3f}." for n, p in report["probes"].items()
    ]
    if drift := report["drift"]:
        verdict = "drift from" if drift["drifts"] else "are like"
        lines.append(f"The {drift['new_rows']:,} new rows {verdict} the old ones.")
    return lines


def _key(store: Store, name: str, run: RunRecord) -> str:
    previous = previous_run(store, name, run)
    return digest(
        [__version__, run.version, previous and previous.version, run.summary["rejected"]]
    )
