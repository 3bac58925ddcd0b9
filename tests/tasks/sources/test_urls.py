"""Sources and stores on file systems other than S3."""

import hashlib
import io
import os
import pickle
import socket
import stat
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import tensorprep as tp
from tensorprep.storage.backend.remote import RemotePath
from tensorprep.storage.index.database import Index
from tensorprep.tasks.core.files.downloads import download
from tensorprep.tasks.core.samples import detached, sample_keys
from tensorprep.tasks.sources import custom
from tensorprep.tasks.sources.registry import AnySourceSpec
from tensorprep.tasks.sources.scanning import scan_source
from tests.helpers import PIXELS_ONLY, assert_same, computed, planned, refused, write_photo
from tests.sources import SOURCES, loading, write_source

LISTINGS = {
    "size alone": lambda _: {},
    "coarse time": lambda _: {"mtime": 1_700_000_000},
    "time in words": lambda _: {"modify": "Nov 14 2023"},
    "empty tag": lambda _: {"md5": None},
    "blob_id": lambda content: {"blob_id": hashlib.sha1(content).hexdigest()},
    "md5": lambda content: {"md5": hashlib.md5(content).hexdigest()},
}


@pytest.fixture
def files(request, tmp_path, monkeypatch):
    """The file system of far://host, which needs its host and lists as the parameter says."""

    class Far(MemoryFileSystem):
        protocol, cachable = "far", False
        store, pseudo_dirs, reads = {}, [""], Counter()
        find = fsspec.AbstractFileSystem.find

        def __init__(self, host, **options):
            assert host == "host"
            super().__init__(**options)

        @staticmethod
        def _get_kwargs_from_urls(url):
            return {"host": urlsplit(url).hostname}

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("far://host"))

        def info(self, path, **options):
            info = super().info(path, **options)
            listed = {name: info[name] for name in ("name", "size", "type")}
            if info["type"] != "file":
                return listed
            return listed | LISTINGS[request.param](self.store[info["name"]].getvalue())

        def ls(self, path, detail=True, **options):
            names = super().ls(path, False, **options)
            return [*map(self.info, names)] if detail else names

        def _open(self, path, mode="rb", **options):
            if mode != "rb":
                return super()._open(path, mode, **options)
            self.reads[path] += 1
            return io.BytesIO(self.cat_file(path))

    monkeypatch.setenv("TENSORPREP_CACHE", str(tmp_path / "cache"))
    fsspec.register_implementation("far", Far, clobber=True)
    return Far("host")


def write_table(files, first_label):
    rows = [f"0.5,{first_label}", *(f"{n}.5,{n % 2}" for n in range(1, 20))]
    files.pipe_file("/data/table.csv", "\n".join(["x,label", *rows]).encode())


@pytest.mark.parametrize("files", LISTINGS, indirect=True)
def test_an_edit_that_keeps_the_size_is_seen(run, files):
    pipeline = tp.Pipeline(source="far://host/data", steps={"load": {}})
    for label in (0, 1):
        write_table(files, label)
        assert run(pipeline).labels.sum() == 10 + label
    assert computed(run(pipeline)) == [0]
    assert stat.S_IMODE(os.stat(download("far://host/data/table.csv").path).st_mode) == 0o600


@pytest.mark.parametrize(
    ("files", "is_read"), [("coarse time", True), ("blob_id", False)], indirect=["files"]
)
def test_only_the_edited_image_is_computed_and_a_tag_spares_reading(run, files, is_read):
    def put(name, seed):
        files.pipe_file(f"/photos/{name}", write_photo("photo.bmp", seed).read_bytes())

    pipeline = tp.Pipeline(source="far://host/photos", steps=PIXELS_ONLY)
    for seed in range(4):
        put(f"{seed}.bmp", seed)
    run(pipeline, foreseen=False)
    put("0.bmp", 9)
    files.reads.clear()
    assert computed(run(pipeline, foreseen=False)) == [1]
    assert ("/photos/1.bmp" in files.reads) == is_read


@pytest.mark.parametrize("files", ["size alone", "coarse time"], indirect=True)
def test_a_store_behind_a_host(run, files, photos):
    pipeline = tp.Pipeline(source=photos, steps=PIXELS_ONLY)
    run(pipeline, store="far://host/store")
    assert computed(run(pipeline, store="far://host/store")) == [0]
    assert_same(tp.open("photos", store="far://host/store"), run(pipeline))
    assert not [name for name in files.store if name.endswith(".tmp")]


@pytest.mark.parametrize("files", ["size alone"], indirect=True)
def test_one_file_is_a_source_and_no_folder_is_skipped(run, files, monkeypatch):
    for label in (0, 1):
        write_table(files, label)
        pipeline = tp.Pipeline(source="far://host/data/table.csv", steps={"load": {}})
        assert run(pipeline).labels.sum() == 10 + label
    files.pipe_file("/data/more/table.csv", b"x,label\n1.5,0")

    listed = type(files).ls

    def ls(self, path, *arguments, **options):
        if path == "/data/more":
            raise TimeoutError("timed out")
        return listed(self, path, *arguments, **options)

    monkeypatch.setattr(type(files), "ls", ls)
    with pytest.raises(tp.TensorprepError, match="Cannot read far://host/data: timed out"):
        planned("far://host/data")


def test_a_host_that_cannot_be_used():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"ftp://127.0.0.1:{unheard.getsockname()[1]}/photos"
        with pytest.raises(tp.TensorprepError, match=f"Cannot read {url}: Connection refused"):
            tp.plan(url)
    with refused("Check the URL"):
        tp.plan("ftp://127.0.0.1:port/photos")
    with refused("host is malformed"):
        tp.plan("ftp://[::1/photos")


def test_the_stamp_of_an_s3_object_is_that_of_the_last_release(monkeypatch):
    written = datetime(2024, 1, 1, 0, 0, 0, 500_000, UTC)
    info = {"type": "file", "size": 5, "LastModified": written, "ETag": '"abc"', "md5": "other"}
    monkeypatch.setattr(MemoryFileSystem, "info", lambda *_: info)
    assert RemotePath("memory://a/b").stamp() == (5, 1704067200 * 10**9, 0, 7221438079771758899)


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize("files", ["md5"], indirect=True)
def test_each_kind_gives_the_same_version_and_sends_no_samples(run, files, name):
    near = run(loading(source := write_source(name, "set")))
    files.put("set", "/set", recursive=True)
    source["path"] = f"far://host/{source['path']}"
    assert_same(run(loading(source, store="other")), near)

    scan = scan_source(AnySourceSpec(**source), Index(None), Path())
    for field in scan.by_basis.values():
        files.reads.clear()
        sent = pickle.dumps(detached(field.read, np.array([7, 2])))
        assert (b"far://host/set" in sent, files.reads) == (True, {})
        assert sample_keys(pickle.loads(sent)(np.arange(2))).tolist() == field.keys[[7, 2]].tolist()


@pytest.mark.parametrize("files", ["md5"], indirect=True)
def test_a_reader_of_your_own_gets_a_copy(run, files, monkeypatch):
    monkeypatch.setattr(custom, "registered", {})
    tp.source("points", ".xyz")(np.loadtxt)
    files.pipe_file("/a.xyz", b"1 2\n3 4\n")
    data = run(tp.Pipeline(source="far://host/a.xyz", steps={"load": {}}))
    assert data["load"][:].tolist() == [[1, 2], [3, 4]]
