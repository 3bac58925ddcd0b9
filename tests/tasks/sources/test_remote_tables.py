"""Tables behind a URL: workers read them, and tasks carry no samples."""

import io
import pickle
import zipfile
from pathlib import Path
from unittest.mock import patch

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tensorprep as tp
from tensorprep.storage.backend.remote import RemotePath, is_url
from tensorprep.storage.index.database import Index
from tensorprep.tasks.core.files.downloads import distrust_downloads
from tensorprep.tasks.core.samples import detached, sample_keys
from tensorprep.tasks.sources.base.cache import Delegation, PartCache, UnreadParts, read_parts
from tensorprep.tasks.sources.registry import AnySourceSpec
from tensorprep.tasks.sources.scanning import scan_source
from tests.helpers import assert_same
from tests.sources import ROWS, SOURCES, jsonl, loading, pgm, ppm, put, wav

LONG = "word " * 2000


def records(folder):
    for part in range(2):
        rows = ({"chat": [{"text": LONG, "n": n}], "body": f"{n} {LONG}"} for n in ROWS[part::2])
        put(folder / f"{part}.jsonl", jsonl([*rows, {"body": " "}]))
    return {"fields": {"chat": None, "body": {"as": "text"}}}


def unclear_alone(folder):
    """Only the first file tells the decimal mark, and that the day comes first."""
    put(folder / "0.csv", "x;day\n1.000,5;25/01/2024\n2,5;26/01/2024\n3;27/01/2024\n")
    put(folder / "1.csv", "x;day\n1.234;01/02/2024\n2.345;02/03/2024\n")
    return {}


def embedded_sounds_and_masks(folder):
    folder.mkdir()
    columns = {"image": map(ppm, ROWS), "mask": map(pgm, ROWS), "audio": map(wav, ROWS)}
    pq.write_table(pa.table({n: [*files] for n, files in columns.items()}), folder / "t.parquet")
    return {"fields": ["mask", "audio"]}


def paths_of_another_machine(folder):
    for n in ROWS:
        put(folder / "photos" / f"{n}.ppm", ppm(n))
    put(folder / "t.csv", "file\n" + "".join(f"C:/me/photos/{n}.ppm\n" for n in [*ROWS, "gone"]))
    return {"image": "file"}


def ids_and_bytes(folder):
    for n in ROWS:
        put(folder / "deep" / "photos" / f"p{n}.ppm", ppm(n))
        put(folder / "raw" / f"{n}.bin", bytes([n]))
    put(folder / "t.csv", "photo,raw\n" + "".join(f"p{n},./raw/{n}.bin\n" for n in ROWS))
    return {"fields": {"photo": {"as": "image"}, "raw": {"as": "bytes"}}}


def in_an_archive(folder):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for n in ROWS:
            archive.writestr(f"photos/{n}.ppm", ppm(n))
        archive.writestr("t.csv", "file,n\n" + "".join(f"photos/{n}.ppm,{n}\n" for n in ROWS))
    put(folder / "all.zip", content.getvalue())
    return {}


NAMES = "features", "texts", "named_images", "embedded_images", "parts_of_sounds"
OTHERS = records, unclear_alone, embedded_sounds_and_masks, paths_of_another_machine, ids_and_bytes
TABLES = {name: SOURCES[name] for name in NAMES} | {write.__name__: write for write in OTHERS}


def spec_of(path, **settings):
    return AnySourceSpec.model_validate(AnySourceSpec.from_shorthand({"path": path} | settings))


def scanned(path, **settings):
    return scan_source(spec_of(path, **settings), Index(None), Path())


@pytest.fixture
def upload(tmp_path):
    """Copies the folder `set` into a file system in memory, and gives its URL."""
    files, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/set"

    def uploaded():
        for path in filter(Path.is_file, Path("set").rglob("*")):
            files.pipe_file(f"{url}/{path.relative_to('set')}", path.read_bytes())
        return url

    yield uploaded
    files.rm(f"memory://{tmp_path.name}", recursive=True)


@pytest.mark.parametrize("write", [*TABLES.values(), in_an_archive])
def test_a_url_gives_the_version_of_a_folder(run, upload, write):
    settings = write(Path("set"))
    far = run(loading({"path": upload()} | settings), store="far", foreseen=False)
    near = run(loading({"path": "set"} | settings), store="near", foreseen=False)
    assert (far.version, len(far.summary["rejected"])) == (
        near.version,
        len(near.summary["rejected"]),
    )
    if write is not records:
        assert_same(far, near)


@pytest.mark.parametrize("name", TABLES)
def test_only_workers_open_the_files(upload, name):
    settings = TABLES[name](Path("set"))
    spec, index, answers = spec_of(upload(), **settings), Index(Path("index.db")), []
    tasks, scan = Delegation(has_workers=True, may_guess=False), None

    def only_local(path):
        assert not is_url(path), f"The planner has opened {path}."
        return False

    while scan is None:
        try:
            with patch("tensorprep.tasks.core.files.opening.is_url", only_local):
                scan = scan_source(spec, index, Path(), tasks=tasks)
        except UnreadParts as parts:
            facts = [*read_parts(pickle.loads(pickle.dumps(parts.reader)), parts.files)]
            answers += facts
            with PartCache(index, spec) as cache:
                for file, fact in zip(parts.files, facts, strict=True):
                    cache.learn(parts, file, fact)
    assert len(pickle.dumps(answers)) < 2 * len(LONG)
    rows = np.array([len(scan.ids) - 1, 0])
    for field in scan.by_basis.values():
        sent = pickle.dumps(detached(field.read, rows))
        assert b"memory://" in sent
        assert len(sent) < len(LONG) / 2
        assert (sample_keys(pickle.loads(sent)(np.arange(2))) == field.keys[rows]).all()


def test_features_that_no_part_gives_alone_go_with_their_tasks(run, upload):
    put("set/0.csv", "x,ok\n1.5,TRUE\n2.5,FALSE\n")
    put("set/1.csv", "x,ok\n3.5,true\n4.5,false\n")
    assert_same(run(loading({"path": upload()}), store="far"), run(loading({"path": "set"})))


@pytest.mark.parametrize("place", ["photos", "../photos", "photos.zip"])
def test_a_lone_table_finds_its_files_without_a_request_for_each(upload, place):
    for n in ROWS:
        put(f"set/tables/{place.removesuffix('.zip')}/{n}.ppm", ppm(n))
    with zipfile.ZipFile("set/tables/photos.zip", "w") as archive:
        for n in ROWS:
            archive.writestr(f"{n}.ppm", ppm(n))
    put("set/tables/t.csv", "file,n\n" + "".join(f"{place}/{n}.ppm,{n}\n" for n in range(40)))
    url = upload()
    with patch.object(
        RemotePath, "is_file", autospec=True, side_effect=RemotePath.is_file
    ) as asked:
        far = scanned(f"{url}/tables/t.csv")
    assert asked.call_count < 3
    near = scanned("set/tables/t.csv")
    assert (len(far.ids), [*far.ids], far.keys.tobytes()) == (12, [*near.ids], near.keys.tobytes())


def test_an_edit_after_the_scan_is_noticed(upload):
    settings = SOURCES["features"](Path("set"))
    scan = scanned(upload(), **settings)
    put("set/part0.csv", Path("set/part0.csv").read_text().replace("3.0", "3.1"))
    upload()
    distrust_downloads()
    with pytest.raises(tp.TensorprepError, match=r"part0\.csv was changed"):
        scan.read(np.arange(3))
