"""Annotations and paired files: who reads them behind a URL, and what becomes of each file."""

import pickle
import shutil
from collections import Counter
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from tensorprep.storage.index.database import Index
from tensorprep.tasks.core.samples import detached, sample_keys
from tensorprep.tasks.sources.base.cache import Delegation, PartCache, UnreadParts, read_parts
from tensorprep.tasks.sources.registry import AnySourceSpec
from tensorprep.tasks.sources.scanning import scan_source
from tests.helpers import assert_same, write_lines
from tests.sources import ROWS, loading, ppm, put, write_source

KINDS = ["coco", "yolo", "voc", "labelme", "cvat", "paired_files", "librispeech"]


@pytest.fixture
def upload(tmp_path):
    """Copies a file or a folder into memory, and gives its URL."""
    files = fsspec.filesystem("memory")

    def copy(path):
        files.put(str(path), url := f"memory://{tmp_path.name}/{Path(path).name}", recursive=True)
        return url

    yield copy
    files.rm(tmp_path.name, recursive=True)


def scanned(settings):
    return scan_source(AnySourceSpec(**settings), Index(None), Path())


def scanned_by_workers(settings, opened):
    """Return the scan, and how often a worker has read each file. What they open is not noted."""
    spec, index, reads = AnySourceSpec(**settings), Index(Path("index.db")), Counter()
    tasks = Delegation(has_workers=True, may_guess=False)
    while True:
        try:
            return scan_source(spec, index, Path(), tasks=tasks), reads
        except UnreadParts as parts:
            reads.update(parts.files.ids)
            before, given = len(opened), pickle.loads(pickle.dumps((parts.reader, parts.files)))
            with PartCache(index, spec) as cache:
                for file, fact in zip(parts.files, read_parts(*given), strict=True):
                    cache.learn(parts, file, pickle.loads(pickle.dumps(fact)))
            del opened[before:]


def names_in(folder):
    return sorted(str(p.relative_to(folder)) for p in Path(folder).rglob("*") if not p.is_dir())


@pytest.mark.parametrize("kind", KINDS)
def test_a_url_gives_the_version_that_a_disk_does(run, upload, kind):
    settings = write_source(kind, "set")
    local = run(loading(settings), foreseen=False)
    for store, path in enumerate(["set", shutil.make_archive("packed", "zip", "set")]):
        pipeline = loading(settings | {"path": upload(path)})
        assert_same(run(pipeline, foreseen=False, store=f"store{store}"), local)


@pytest.mark.parametrize("kind", KINDS)
def test_workers_read_the_files_and_tasks_hold_no_samples(upload, monkeypatch, kind):
    settings = write_source(kind, "set")
    if kind == "yolo":
        Path("set/labels/7.txt").unlink()
        write_lines("set/train.txt", [f"{n}.ppm" for n in ROWS])
    url, opened = upload("set"), []

    def spying(method):
        def spy(self, path, *arguments, **options):
            opened.append(path)
            return method(self, path, *arguments, **options)

        return spy

    for name in ("_open", "cat_file"):
        monkeypatch.setattr(MemoryFileSystem, name, spying(getattr(MemoryFileSystem, name)))
    # This file system lists no tags, so each file would be fetched to be hashed.
    monkeypatch.setattr("tensorprep.tasks.sources.listing._content_tag", lambda *_: 1)
    scan, reads = scanned_by_workers(settings | {"path": url}, opened)
    rows = np.array([9, 2, 11])
    sent = {name: pickle.dumps(detached(field.read, rows)) for name, field in scan.fields.items()}
    assert (opened, sorted(reads)) == ([], names_in("set"))
    assert {count for name, count in reads.items() if not name.endswith(".ppm")} == {1}
    for name, field in scan.fields.items():
        samples = pickle.loads(sent[name])(np.arange(len(rows)))
        assert np.array_equal(sample_keys(samples), field.keys[rows])
        assert not any(
            sample.encode() in sent[name] for sample in samples if isinstance(sample, str)
        )


def test_yolos_files_are_read_twice_at_most(upload):
    for n in ROWS:
        put(f"set/{n}.ppm", ppm(n))
        put(f"set/{n}.txt", f"0 {0.7 + n / 100} 0.75 0.95 0.95 0.8 0.8 2 0.9 0.9 2")
    scan, reads = scanned_by_workers({"path": upload("set"), "type": "yolo"}, [])
    notes = " ".join(scan.notes)
    assert ("as two corners" in notes, "keypoints" in notes, reads["0.txt"]) == (True, True, 2)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", KINDS)
def test_each_file_is_accounted_for_once(kind, seed):
    settings, draws = write_source(kind, "set"), np.random.default_rng(seed)
    names = names_in("set")
    rows = [name for name in names if name.endswith((".ppm", ".wav"))]
    per_row = [name for name in names if Path(name).stem[-1].isdigit()]
    gone, broken, linked = (Path("set", name) for name in draws.choice(per_row, 3, replace=False))
    gone.unlink()
    broken.write_bytes(b"\0\xff")
    linked.unlink()
    linked.symlink_to("nowhere")
    for name in ("more/stray.ppm", "notes.pdf", "settings.json", ".hidden"):
        put(f"set/{name}", ppm(99) if name.endswith(".ppm") else "{}")
    if seed % 2:
        write_lines("set/lists/train.txt", rows[3:])
        write_lines("set/lists/test.txt", rows[1:4])
        settings["ignore"] = "lists" if kind == "librispeech" else "*.pdf"
    scan = scanned(settings)
    rejected = [name for name, _ in scan.rejected if name != str(gone.relative_to("set"))]
    passed = [name for some in scan.passed_over.values() for name in some]
    assert sorted([*scan.ids, *scan.used, *rejected, *passed]) == names_in("set")


def test_images_outside_the_root_are_counted():
    settings = write_source("voc", "set")
    put("set/previews/1.ppm", ppm(99))
    scan = scanned(settings | {"root": "set/JPEGImages"})
    assert (len(scan.ids), scan.passed_over) == (12, {"outside the root": ["previews/1.ppm"]})
