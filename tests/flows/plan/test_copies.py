"""Copies of a sample lie in one split and in one fold, whatever their files' metadata."""

import io
import json
import re
import shutil
import struct
from pathlib import Path

import av
import numpy as np
import pillow_heif
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, PngImagePlugin

import tensorprep as tp
from tensorprep.flows.plan.graph import build_graph
from tensorprep.flows.spec.job import Job
from tensorprep.flows.spec.options import Options
from tensorprep.storage.keys import text_keys
from tensorprep.tasks.codecs.images.payloads import payload_key
from tensorprep.tasks.codecs.media.payloads import media_payload
from tensorprep.tasks.sources.base.strata import connected
from tensorprep.tasks.sources.images import image_payload_key
from tests.helpers import write_lines, write_photo

pillow_heif.register_heif_opener()
SOUNDS = {
    "wav": "pcm_s16le", "aiff": "pcm_s16be", "flac": "flac", "mp3": "mp3", "ogg": "libopus",
    "m4a": "aac", "mka": "flac", "avi": "pcm_s16le",
}  # fmt: skip


def picture(path, seed, title=""):
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x010E] = title
    text.add_text("Title", title)
    tags = {"exif": exif.tobytes(), "pnginfo": text, "comment": title}
    return write_photo(path, seed, (16, 16), **tags if title else {})


def sound(path, seed, title=""):
    Path(path).parent.mkdir(exist_ok=True)
    samples = np.random.default_rng(seed).integers(-9000, 9000, (1, 4800), np.int16)
    with av.open(str(path), "w") as file:
        file.metadata.update({"title": title} if title else {})
        stream = file.add_stream(SOUNDS[Path(path).suffix[1:]], 48000, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples, "s16", "mono")
        frame.sample_rate, frame.pts = 48000, 0
        file.mux(stream.encode(frame) + stream.encode(None))
    return Path(path)


def splits(source):
    table = build_graph(Job.of(tp.Pipeline(source=source, steps={"load": {}}), Options())).table
    return dict(zip(table.ids, table.splits.tolist(), strict=True))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "gif", "avif", "heic", *SOUNDS])
def test_a_payload_leaves_out_the_metadata_and_nothing_else(suffix):
    def key(content):
        file = io.BytesIO(content)
        return payload_key(file, media_payload) if suffix in SOUNDS else image_payload_key(file)

    write = sound if suffix in SOUNDS else picture
    plain, tagged, other = (
        write(f"a.{suffix}", *how).read_bytes() for how in [(1,), (1, "A title " * 9), (2,)]
    )
    assert plain != tagged
    assert key(plain) == key(tagged) != key(other)
    for cut in range(64, len(tagged), len(tagged) // 40):
        assert key(tagged[:cut]) != key(other)
    if suffix in ("mp3", "jpg"):
        ape = b"item" + b"APETAGEX" + struct.pack("<IIII8x", 2000, 36, 1, 0)
        assert key(plain + ape + b"TAG".ljust(128)) == key(plain)


@pytest.mark.parametrize(("write", "suffix"), [(picture, "jpg"), (sound, "wav")])
def test_copies_share_a_split_and_other_rows_keep_theirs(write, suffix):
    for seed in range(60):
        write(f"set/{seed}.{suffix}", seed)
    as_bytes = {"path": "set", "fields": {"file": {"files": f"*.{suffix}", "as": "bytes"}}}
    before = splits("set")
    assert before == splits(as_bytes)
    for seed in range(30):
        write(f"set/{seed}t.{suffix}", seed, "Rated")
    lines = [f"r{n},{path}" for n, path in enumerate(sorted(Path("set").iterdir()))]
    table = {"path": write_lines("t.csv", ["name,file", *lines]), "id": "name"}
    by_id = splits(table | ({"type": "audio"} if write is sound else {}))
    by_id = {line.split("/")[1]: by_id[line.split(",")[0]] for line in lines}
    for after in (by_id, splits("set")):
        assert all(after[f"{n}.{suffix}"] == after[f"{n}t.{suffix}"] for n in range(30))
    assert all(after[f"{n}.{suffix}"] == before[f"{n}.{suffix}"] for n in range(30, 60))


def test_copies_in_a_parquet_file_share_a_split():
    images = [picture("a.png", n // 2, "Rated" * (n % 2)).read_bytes() for n in range(60)]
    pq.write_table(pa.table({"image": images}), "t.parquet")
    found = [*splits("t.parquet").values()]
    assert found[::2] == found[1::2]
    assert len({*found}) == 3


def test_folds_keep_copies_together(run):
    for seed in range(20):
        picture(f"set/{seed}.png", seed)
        picture(f"set/{seed}t.png", seed, "Rated")
    run(tp.Pipeline(source="set", steps={"load": {"size": 8}}))
    for fold in tp.open("set").folds(3):
        train, val = ({n[:-4].rstrip("t") for n in fold.dataset(s).ids} for s in ("train", "val"))
        assert not train & val


def test_rows_are_tied_through_others():
    assert connected([text_keys("abbccde"), text_keys("uvwwxxy")]).tolist() == [0, 1, 1, 1, 1, 1, 6]


def test_copies_in_groups_of_different_splits_stop_the_run(run):
    for seed in range(30):
        picture(f"set/p{seed}/1.png", seed)
    source = {"path": "set", "pattern": "{group}/*"}
    by_split = {split: name for name, split in splits(source).items()}
    copy = by_split[0].replace("1.png", "2.png")
    shutil.copy(f"set/{by_split[2]}", f"set/{copy}")
    settings = {"source": source, "steps": {"load": {"size": 8}}}
    with pytest.raises(tp.TensorprepError, match="is a copy of") as stop:
        run(tp.Pipeline(**settings))
    spare = json.loads(re.search("`exclude: (.*)`", str(stop.value))[1])
    assert (spare, len(run(tp.Pipeline(**settings, exclude=spare)))) == ([copy], 30)
