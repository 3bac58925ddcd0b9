"""Run gc for the command and for its flow: check the options, and put the outcome into words."""

from dataclasses import asdict
from typing import Any

from rich.filesize import decimal

from tensorprep.errors import UsageError, counted, some
from tensorprep.storage.store import Store
from tensorprep.storage.upkeep.gc import collect
from tensorprep.tasks.core.settings import seconds_in


def clean_up(
    root: str | None, keep: int, grace: str, dry_run: bool, drop_answers: bool = False
) -> dict[str, Any]:
    if (seconds := seconds_in(grace)) is None:
        raise UsageError(f"--grace takes a time such as 0, 30m or 2d, not '{grace}'.")
    if keep < 0:
        raise UsageError(f"--keep must be 0 or more, not {keep}.")
    store = Store(root)
    store.require_present()
    return asdict(
        collect(store, keep=keep, grace=seconds, dry_run=dry_run, drop_answers=drop_answers)
    )


def cleanup_lines(done: dict[str, Any]) -> list[str]:
    words = (
        ("Would free", "Would merge", "Would drop")
        if done["dry_run"]
        else ("Freed", "Merged", "Dropped")
    )
    freed, dropped = decimal(max(done["bytes_freed"], 0)), done["versions_removed"]
    lines = [
        f"{words[0]} {freed} in {counted(done['files_removed'], 'file')}, "
        f"keeping {counted(done['versions_kept'], 'version')}."
    ]
    if dropped:
        lines.append(f"{words[2]} {counted(len(dropped), 'version')}: {some(dropped)}.")
    if done["files_merged"]:
        merged = counted(done["files_merged"], "small or partly unused file")
        lines.append(f"{words[1]} {merged} into {done['files_written']:,}.")
    if done["answers_dropped"]:
        lines.append(f"{words[2]} {counted(done['answers_dropped'], 'recorded answer')}.")
    if done["answers_unused"]:
        answers = counted(done["answers_unused"], "recorded answer")
        lines.append(
            f"Left {answers} of steps that no kept version has; --drop-answers deletes those that "
            "are past the grace period."
        )
    if done["recent_files"]:
        recent = counted(done["recent_files"], "unused file")
        lines.append(f"Left {recent} from within the grace period; --grace 0 takes those too.")
    if done["versions_open"]:
        lines.append(
            f"Left {counted(done['versions_open'], 'older version')} that a process has open."
        )
    if done["steps_in_use"]:
        steps = counted(done["steps_in_use"], "step")
        lines.append(f"Left the files of {steps} that a run uses, or whose manifest is damaged.")
    if done["steps_incomplete"]:
        steps = counted(done["steps_incomplete"], "step")
        lines.append(f"Left the files of {steps} with damage; `tensorprep verify` says where.")
    if done["files_unmerged"]:
        files = counted(done["files_unmerged"], "file")
        lines.append(f"There was no room to merge {files}; run gc again to go on.")
    return lines
