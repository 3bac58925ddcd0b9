"""A small source of each kind, whose bytes depend on no encoder and no random generator."""

import io
import json
import pickle
import struct
import tarfile
import wave
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ROWS = range(12)
SOURCES = {}


def source(write):
    """Register a function that fills a folder, and gives the settings that read it."""
    SOURCES[write.__name__] = write
    return write


def put(path, content):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def numbers(seed, *shape):
    return ((np.arange(np.prod(shape)) * (2 * seed + 3) + seed) % 251).reshape(shape)


def ppm(seed):
    return b"P6 16 12 255\n" + numbers(seed, 12, 16, 3).astype(np.uint8).tobytes()


def pgm(seed):
    return b"P5 16 12 255\n" + bytes([0] * 16 * (3 + seed % 5) + [1] * 16 * (9 - seed % 5))


def wav(seed):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(numbers(seed, 4000).astype("<i2").tobytes())
    return file.getvalue()


def gif(seed):
    """Two frames of one pixel."""
    frame = b"!\xf9\x04\0\x0a\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0"
    return b"GIF89a\1\0\1\0\x80\0\0" + bytes([seed, 0, 0, 0, 0, 0]) + 2 * frame + b";"


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def nifti(values):
    """Bytes [X, Y, Z] in voxels of 1 x 1 x 2 mm."""
    header = bytearray(352)
    struct.pack_into("<i36x8h", header, 0, 348, 3, *values.shape, 1, 1, 1, 1)
    struct.pack_into("<3h9f", header, 70, 2, 8, 0, 1, 1, 1, 2, 0, 0, 0, 0, 352)
    header[344:347] = b"n+1"
    return bytes(header) + values.astype(np.uint8).tobytes("F")


def dicom(seed, depth):
    """A slice of 3 x 4 pixels, in the implicit encoding."""
    syntax = b"\2\0\x10\0UI\x12\0" + b"1.2.840.10008.1.2\0"
    short = partial(struct.pack, "<H")
    tags = {0x20000E: b"1.%02d" % (seed + 10), 0x200032: b"0\\0\\%d " % depth}
    tags |= {0x200037: b"1\\0\\0\\0\\1\\0 ", 0x280002: short(1), 0x280004: b"MONOCHROME2 "}
    tags |= {0x280010: short(3), 0x280011: short(4), 0x280030: b"1\\1 "}
    tags |= {0x280100: short(8), 0x280101: short(8), 0x280103: short(0)}
    tags[0x7FE00010] = numbers(seed + depth, 12).astype(np.uint8).tobytes()
    body = (struct.pack("<HHI", *divmod(tag, 2**16), len(v)) + v for tag, v in tags.items())
    return bytes(128) + b"DICM" + syntax + b"".join(body)


def tar(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, content in members:
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def kind(row):
    return ("owl", "wren")[row % 2]


@source
def images(folder):
    for n in ROWS:
        put(folder / kind(n) / f"{n}.ppm", ppm(n))
    return {}


@source
def listed_images(folder):
    images(folder)
    put(folder / "train.txt", "".join(f"{kind(n)}/{n}.ppm\n" for n in ROWS[4:]))
    put(folder / "test.txt", "".join(f"{kind(n)}/{n}.ppm\n" for n in ROWS[:4]))
    return {}


@source
def shards(folder):
    for shard in range(2):
        pairs = (((f"{n}.ppm", ppm(n)), (f"{n}.cls", b"%d" % (n % 3))) for n in ROWS[shard::2])
        put(folder / f"000{shard}.tar", tar(member for pair in pairs for member in pair))
    return {}


@source
def sounds(folder):
    for n in ROWS:
        put(folder / kind(n) / f"{n}.wav", wav(n))
    return {}


@source
def videos(folder):
    for n in ROWS:
        put(folder / kind(n) / f"{n}.gif", gif(n))
    return {"type": "video"}


@source
def volumes(folder):
    for n in ROWS:
        put(folder / kind(n) / f"{n}.nii", nifti(numbers(n, 4, 3, 2)))
    return {}


@source
def series(folder):
    for n, depth in ((n, depth) for n in ROWS for depth in range(2)):
        put(folder / kind(n) / f"s{n}" / f"{depth}.dcm", dicom(n, depth))
    return {}


@source
def documents(folder):
    for n in ROWS:
        put(folder / kind(n) / f"{n}.txt", f"The {kind(n)} sang {n} times.\n  Then it left.\n")
    return {}


@source
def lines(folder):
    put(folder / "train.txt", "".join(f"Line {n} \n" for n in ROWS[4:]))
    put(folder / "test.txt", "".join(f"Line {n}\n" for n in ROWS[:4]))
    return {}


@source
def arrays(folder):
    for split, rows in (("train", ROWS[4:]), ("test", ROWS[:4])):
        put(folder / f"x_{split}.npy", npy(np.stack([numbers(n, 5) for n in rows]).astype("<f4")))
        put(folder / f"y_{split}.npy", npy(np.array(rows, "<i8") % 3))
    return {}


@source
def array_files(folder):
    for n in ROWS:
        put(folder / kind(n) / f"{n}.npy", npy(numbers(n, 7).astype("<f4")))
    return {}


@source
def features(folder):
    for part in range(2):
        cells = (f"{n * 1.5},{kind(n // 2)},{n + 14}/02/2024,{kind(n)}\n" for n in ROWS[part::2])
        put(folder / f"part{part}.csv", "mass,song,seen,label\n" + "".join(cells))
    return {}


@source
def texts(folder):
    for part in range(2):
        rows = ({"body": f" Note {n}", "label": kind(n)} for n in ROWS[part::2])
        put(folder / f"{part}.jsonl", jsonl(rows))
    return {"text": "body"}


@source
def conversations(folder):
    rows = ({"instruction": f"Name bird {n}.", "output": f"It is the {kind(n)}."} for n in ROWS)
    put(folder / "birds.jsonl", jsonl(rows))
    return {}


@source
def named_images(folder):
    for n in ROWS:
        put(folder / "photos" / f"{n}.ppm", ppm(n))
    put(folder / "birds.csv", "file,bird\n" + "".join(f"photos/{n}.ppm,{kind(n)}\n" for n in ROWS))
    return {"label": "bird"}


@source
def embedded_images(folder):
    folder.mkdir(parents=True, exist_ok=True)
    photos = [{"bytes": ppm(n), "path": f"{n}.ppm"} for n in ROWS]
    table = pa.table({"image": photos, "label": [n % 2 for n in ROWS]})
    pq.write_table(table, folder / "birds.parquet", row_group_size=5)
    return {}


@source
def parts_of_sounds(folder):
    for n in ROWS[:6]:
        put(folder / f"{n}.wav", wav(n))
    rows = ({"audio": f"{n // 2}.wav", "offset": n % 2 / 10, "duration": 0.1} for n in ROWS)
    put(folder / "manifest.jsonl", jsonl(row | {"words": f"Word {row}"} for row in rows))
    return {"fields": ["audio", "words"]}


@source
def paired_files(folder):
    for n in ROWS:
        put(folder / "images" / f"{n}.ppm", ppm(n))
        put(folder / "masks" / f"{n}.pgm", pgm(n))
        put(folder / "notes" / f"{n}.txt", f"Note {n}")
        put(folder / "traces" / f"{n}.npy", npy(numbers(n, n + 1).astype("<f4")))
        put(folder / "raw" / f"{n}.bin", bytes([n]))
    files = {"image": "images/*", "mask": "masks/*", "note": "notes/*", "trace": "traces/*"}
    return {"fields": files | {"raw": {"files": "raw/*", "as": "bytes"}}}


@source
def coco(folder):
    for n in ROWS:
        put(folder / "images" / f"{n}.ppm", ppm(n))
    content = {
        "images": [{"id": n, "file_name": f"{n}.ppm", "width": 16, "height": 12} for n in ROWS],
        "categories": [{"id": n + 1, "name": kind(n)} for n in range(2)],
        "annotations": [
            {"image_id": n, "category_id": n % 2 + 1, "bbox": [2, 3, 1 + n, 4]} for n in ROWS
        ],
    }
    put(folder / "instances.json", json.dumps(content))
    return {"type": "coco"}


@source
def yolo(folder):
    for n in ROWS:
        put(folder / "images" / f"{n}.ppm", ppm(n))
        put(folder / "labels" / f"{n}.txt", f"{n % 2} 0.5 0.5 {0.1 + n / 20:.2f} 0.25\n")
    put(folder / "classes.txt", "owl\nwren\n")
    return {"type": "yolo"}


@source
def voc(folder):
    for n in ROWS:
        box = f"<xmin>2</xmin><ymin>3</ymin><xmax>{3 + n}</xmax><ymax>7</ymax>"
        put(folder / "JPEGImages" / f"{n}.ppm", ppm(n))
        put(
            folder / "Annotations" / f"{n}.xml",
            "<annotation><size><width>16</width><height>12</height></size>"
            f"<object><name>{kind(n)}</name><bndbox>{box}</bndbox></object></annotation>",
        )
    return {"type": "voc"}


@source
def labelme(folder):
    for n in ROWS:
        put(folder / f"{n}.ppm", ppm(n))
        shapes = [
            {"label": kind(n), "points": [[2, 3], [3 + n, 7]], "shape_type": "rectangle"},
            {"label": "egg", "points": [[8, 6], [8, 8]], "shape_type": "circle"},
            {"label": "eye", "points": [[n, 1]], "shape_type": "point"},
        ]
        content = {"shapes": shapes, "imagePath": f"{n}.ppm", "imageWidth": 16, "imageHeight": 12}
        put(folder / f"{n}.json", json.dumps(content))
    return {"type": "labelme"}


@source
def cvat(folder):
    labels = "".join(f"<label><name>{name}</name></label>" for name in ("wren", "owl", "egg"))
    lines = [f"<annotations><version>1.1</version><meta><project><labels>{labels}</labels>"]
    lines.append("</project></meta>")
    for n in ROWS:
        subset = "Test" if n < 4 else "Train"
        put(folder / "images" / subset / f"{n % 8}.ppm", ppm(n))
        lines += [
            f'<image name="{n % 8}.ppm" subset="{subset}" width="16" height="12">',
            f'<box label="{kind(n)}" xtl="2" ytl="3" xbr="{3 + n}" ybr="7" rotation="{10 * n}"/>',
            '<mask label="egg" rle="1, 4, 1" left="5" top="6" width="3" height="2"/></image>',
        ]
    put(folder / "annotations.xml", "\n".join([*lines, "</annotations>"]))
    return {"type": "cvat"}


@source
def librispeech(folder):
    for speaker in range(2):
        names = {n: f"{speaker}-7-{n:04}" for n in ROWS[speaker::2]}
        for n, name in names.items():
            put(folder / f"{speaker}/7/{name}.wav", wav(n))
        lines = (f"{name} THE {kind(n).upper()} SANG {n} TIMES\n" for n, name in names.items())
        put(folder / f"{speaker}/7/{speaker}-7.trans.txt", "".join(lines))
    return {"label": "none", "fields": {"audio": "**/*.wav", "text": "**/*.txt"}}


@source
def cifar(folder):
    for name, rows in (("data_batch_1", ROWS[4:]), ("test_batch", ROWS[:4])):
        pixels = np.stack([numbers(n, 3072) for n in rows]).astype(np.uint8)
        put(folder / name, pickle.dumps({"data": pixels, "labels": [n % 2 for n in rows]}))
    put(folder / "batches.meta", pickle.dumps({"label_names": [kind(0), kind(1)]}))
    return {}


@source
def export(folder):
    about = {"splits": "000000000022", "dtype": "float32", "has_labels": True}
    facts = {"name": "birds", "version": "0", "column": "load", "classes": [kind(0), kind(1)]}
    arrays = {"metadata": np.array(json.dumps(facts | {"export": about}))}
    for split, rows in (("train", ROWS[:10]), ("test", ROWS[10:])):
        arrays[f"{split}_inputs"] = np.stack([numbers(n, 5) for n in rows]).astype("<f4")
        arrays[f"{split}_targets"] = np.array(rows, "<i8") % 2
        arrays[f"{split}_ids"] = np.array([f"bird {n}" for n in rows])
    np.savez(file := io.BytesIO(), **arrays)
    put(folder / "birds.npz", file.getvalue())
    return {"path": str(folder / "birds.npz")}


def write_source(name, folder):
    """The settings of a source of that name, which is written into the folder."""
    return {"path": str(folder)} | SOURCES[name](Path(folder))


def loading(settings, **options):
    """A pipeline that only loads each field."""
    import tensorprep as tp

    is_annotated = settings.get("type") in ("coco", "yolo", "voc", "labelme", "cvat")
    names = settings.get("fields") or (["image", "objects"] if is_annotated else ["load"])
    steps = {name: {"use": "load"} for name in names}
    return tp.Pipeline(source=settings, steps=steps, **options)
