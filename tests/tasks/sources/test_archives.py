"""An archive reads as the folder that it would unpack to."""

import io
import os
import shutil
import struct
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import tensorprep as tp
from tensorprep.tasks.core.files import archives as formats
from tests.helpers import (
    PIXELS_ONLY,
    assert_same,
    counts,
    loaded,
    planned,
    refused,
    write_lines,
    write_photo,
    write_photos,
)

FORMATS = ["zip", "tar", "gztar", "bztar", "xztar"]


def pack(folder, kind="zip", name="packed"):
    return Path(shutil.make_archive(name, kind, folder))


def pixels(source, **settings):
    return tp.Pipeline(source={"path": source, **settings}, steps=PIXELS_ONLY, name="photos")


def write_tar(path, members):
    Path(path).parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))


def photo(seed):
    return write_photo("scratch.png", seed).read_bytes()


def test_each_format_has_the_rows_of_its_folder(run, photos):
    plain = run(pixels(photos))
    for kind in FORMATS:
        assert tp.plan(pixels(pack(photos, kind)))["version"] == plain.version
    before = set(Path().rglob("*"))
    assert_same(run(pixels("packed.tar.gz"), store="fresh"), plain)
    assert {path.parts[0] for path in set(Path().rglob("*")) - before} == {"fresh"}
    assert tp.plan("packed.tar.xz")["name"] == "packed"


def test_a_changed_member_is_computed_alone(run, photos):
    run(pixels(pack(photos)))
    write_photo(photos / "cat/0000.png", 99)
    assert counts(run(pixels(pack(photos)))) == {"load": 1}


def test_a_wrapping_folder_and_a_macs_leftovers(photos):
    with zipfile.ZipFile("pets.zip", "w") as archive:
        for path in photos.rglob("*.png"):
            archive.write(path, f"pets/{path.relative_to(photos)}")
        archive.writestr("__MACOSX/pets/cat/._0000.png", "junk")
        archive.writestr("pets/dog/b\u00fccher.png", photo(77))
    data = loaded("pets.zip")
    assert (data.classes, len(data), data.summary["ignored"]) == (["cat", "dog"], 25, 1)
    assert "pets/dog/b\u00fccher.png" in data.ids


def test_an_archive_for_each_split(photos):
    pack(photos, name="set/train")
    pack(write_photos(Path("more"), 4, 50), "gztar", name="set/test")
    summary = planned("set")
    assert (summary["splits"], [*summary["classes"]]) == ({"train": 24, "test": 4}, ["cat", "dog"])


def test_an_archive_beside_its_content_stays_shut(photos):
    shutil.move(pack(photos), photos)
    assert planned(photos)["rows"] == 24


def test_webdataset_shards(run):
    for shard, split in enumerate(["train", "train", "test"]):
        members = {}
        for n in range(4 * shard, 4 * shard + 4):
            own = {"png": photo(n), "cls": b"%d\n" % (n % 2), "txt": b"no. %d" % n}
            members |= {f"{n}.{suffix}": content for suffix, content in own.items()}
        write_tar(f"shards/pets-{split}-{shard:06}.tar", members)
    data = loaded("shards")
    assert (data.classes, data.summary["splits"]) == (["0", "1"], {"train": 8, "test": 4})
    assert data.labels.tolist() == [int(Path(name).stem) % 2 for name in data.ids]

    source = {"path": "shards", "fields": {"image": "**/*.png", "caption": "**/*.txt"}}
    steps = {"image": {"use": "load"}, "caption": {"use": "load"}}
    data = run(tp.Pipeline(source=source, steps=steps))
    assert data["caption"][:] == [f"no. {Path(name).stem}" for name in data.ids]


def test_shards_beside_a_table_are_pointed_out():
    write_tar("shards/00000.tar", {f"{n}.png": photo(n) for n in range(4)})
    write_lines("shards/00000.csv", ["width,height", "1,2", "3,4"])
    with refused("Nearly all of the source lies in 00000.tar"):
        planned("shards")
    assert planned({"path": "shards", "type": "images"})["rows"] == 4


def test_other_kinds_of_source(photos):
    rows = np.arange(40, dtype=np.float32).reshape(20, 2)
    for folder in ("table", "parquet", "npy", "npz", "pt"):
        Path(folder).mkdir()
    frame = pd.DataFrame(rows, columns=["a", "b"])
    frame.to_csv("table/rows.csv", index=False)
    frame.to_parquet("parquet/rows.parquet")
    np.save("npy/rows.npy", rows)
    np.savez("npz/rows.npz", x=rows)
    torch.save(torch.from_numpy(rows), "pt/rows.pt")
    for n in range(6):
        write_lines(f"texts/{'ab'[n % 2]}/{n}.txt", [f"text {n}"])
    write_lines(photos / "labels.csv", ["file,kind", "cat/0000.png,x", "dog/0001.png,y"])
    for folder in ("table", "parquet", "npy", "npz", "pt", "texts", photos):
        settings = {"label": "kind"} if folder == photos else {}
        packed = tp.Pipeline(source={"path": pack(folder), **settings}, steps={"load": {}})
        data = tp.run(packed, name=Path(folder).name, quiet=True)
        assert_same(data, loaded({"path": folder, **settings}))


def test_a_damaged_member_is_rejected_by_name(photos):
    with zipfile.ZipFile(path := pack(photos)) as archive:
        at = archive.getinfo("cat/0000.png").header_offset + 200
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)
    summary = planned(path)
    assert summary["rows"] == 23
    assert summary["rejected"] == [
        {"id": "cat/0000.png", "reason": "its copy in the archive is damaged"}
    ]


@pytest.mark.parametrize("kind", FORMATS)
def test_an_archive_that_is_cut_short(photos, kind):
    os.truncate(path := pack(photos, kind), path.stat().st_size // 2)
    with refused(f"Cannot read the archive .*{path.name}.*Download it again"):
        planned(path)


def test_a_member_past_the_limit_is_refused_by_its_header():
    (member := tarfile.TarInfo("huge.png")).size = formats.MAX_MEMBER_BYTES + 1
    Path("big.tar").write_bytes(member.tobuf() + bytes(2048))
    with zipfile.ZipFile("big.zip", "w") as archive:
        archive.writestr("huge.png", "x")
    content = bytearray(Path("big.zip").read_bytes())
    struct.pack_into("<I", content, content.index(b"PK\1\2") + 24, member.size)
    Path("big.zip").write_bytes(content)
    for name in ("big.tar", "big.zip"):
        with refused("huge.png in .* the limit for a member is 2 GiB"):
            planned(name)


def test_names_lead_nowhere_outside():
    write_tar("odd.tar", {"../cat/1.png": photo(1), "/dog/2.png": photo(2)})
    with tarfile.open("odd.tar", "a") as archive:
        link = tarfile.TarInfo("dog/3.png")
        link.type, link.linkname = tarfile.SYMTYPE, str(Path("scratch.png").resolve())
        archive.addfile(link)
    data = loaded("odd.tar")
    assert data.ids == ["cat/1.png", "dog/2.png"]
    assert [row["id"] for row in data.summary["rejected"]] == ["dog/3.png"]


def test_links_in_a_zip():
    with zipfile.ZipFile("texts.zip", "w") as archive:
        archive.writestr("a/1.txt", "one")
        for name, target in {"b/2.txt": "../a/1.txt", "b/3.txt": "gone.txt"}.items():
            (link := zipfile.ZipInfo(name)).external_attr = 0o120777 << 16
            archive.writestr(link, target)
    data = loaded("texts.zip")
    assert (data["load"][:], data.summary["rejected"][0]["id"]) == (["one", "one"], "b/3.txt")


def test_a_table_beside_an_archive_of_its_images(photos):
    pack(photos, name="set/images")
    write_lines("set/train.csv", ["file,kind", "0000.png,x", "0001.png,y"])
    assert planned({"path": "set", "label": "kind"})["rows"] == 2
