"""A fault that passes is no damage, and costs no file."""

import errno
import io
import itertools
import os
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import pytest

import tensorprep as tp
from tests.helpers import artifacts, assert_same, command, flip, gc, rot, verify, write_photos

INDEX = Path(".tensorprep/index.sqlite")
FAULTS = {
    "no errno": PermissionError("The provided token has expired."),
    "invalid": OSError(errno.EINVAL, "Bad Request"),
    "denied": PermissionError(errno.EACCES, "Permission denied"),
    "ends early": None,
}


def pixels(size):
    return tp.Pipeline(source="photos", steps={"load": {"size": size}})


def files():
    return {p for p in Path(".tensorprep").rglob("*") if p.is_file() and p != INDEX}


@contextmanager
def failing(fault, first, count):
    """Of the reads and listings in the store, these fail. Gives the list of those that did."""
    reads, failed, store = itertools.count(), [], os.path.abspath(".tensorprep")

    def fails(path):
        if str(path).startswith(store) and first <= next(reads) < first + count:
            failed.append(path)
            if fault:
                raise fault
            return True
        return False

    class File(io.BufferedReader):
        def read(self, size=-1):
            content = super().read(size)
            return content[: len(content) // 2] if fails(self.name) else content

    def opened(path, mode="r", *rest, real=io.open, **options):
        return File(io.FileIO(path)) if mode == "rb" else real(path, mode, *rest, **options)

    def listing(real):
        return lambda path=".": real(path) if not (fault and fails(path)) else None

    with (
        patch("io.open", opened),
        patch("os.listdir", listing(os.listdir)),
        patch("os.scandir", listing(os.scandir)),
    ):
        yield failed


@pytest.fixture
def tagged(run, photos):
    """Leaves a tagged version, an older one and the latest, all of which gc keeps."""
    expected = run(pixels(8), store="sound")
    run(pixels(8))
    command("tag", "photos", "paper")
    run(pixels(9))
    run(pixels(10))
    return expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "count"), [("no errno", 999), ("invalid", 1), ("denied", 1), ("ends early", 999)]
)
def test_a_fault_at_each_read(tagged, fault, count):
    before = files()
    for first in itertools.count():
        INDEX.unlink(missing_ok=True)
        with failing(FAULTS[fault], first, count) as failed, suppress(tp.TensorprepError):
            command("gc", "--keep", 2, "--grace", 0)
        command("gc", "--keep", 2, "--grace", 0)
        assert files() == before, failed
        if not failed:
            break
    assert first > 50
    assert verify()["ok"]
    assert_same(tp.open("photos@paper"), tagged)


def test_a_verdict_in_the_index_is_not_believed(tagged):
    from tensorprep.storage.index.database import Index  # no public way leaves a verdict there

    index, before = Index(INDEX), files()
    for path in artifacts("load"):
        ((name, entry),) = index.all(space := f"artifacts 3/load/{path.parent.name}").items()
        index.put(space, {name: (*entry[:8], "cut")})
    gc(keep=2)
    assert files() == before
    assert_same(tp.open("photos@paper"), tagged)


def test_gc_spares_a_step_that_lacks_rows(run, photos):
    run(pixels(8))
    (lost,) = artifacts("load")
    write_photos(photos, 30, start=24)
    run(pixels(8))
    command("tag", "photos", "paper")
    flip(lost)
    for is_index_lost in (False, True):
        if is_index_lost:
            INDEX.unlink()
        assert gc()["steps_incomplete"] == 1
        assert lost in artifacts("load")
    flip(lost)  # as from a backup
    assert verify()["ok"]


def test_the_copy_that_stays_is_read_before_the_other_goes(run, photos):
    run(pixels(8), store="other")
    write_photos(photos, 2, start=24)
    expected = run(pixels(8), store="sound")
    run(pixels(8))
    (large,), (small,) = artifacts("load"), artifacts("load", "other")
    (copy := large.with_name(small.name)).write_bytes(small.read_bytes())
    rot(large, lambda: tp.plan(pixels(8)))
    gc()
    assert copy.exists()
    healed = run(pixels(8))
    assert healed.summary["steps"]["load"]["computed"] == 2
    assert_same(healed, expected)
