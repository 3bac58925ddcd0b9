"""The examples with boxes, masks, audio and video, on public data."""

import json
import math
import os
import shutil
from collections import Counter
from itertools import islice
from pathlib import Path

import av
import librosa
import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from pycocotools.coco import COCO

from tests.helpers import counts, example, said

pytestmark = pytest.mark.slow
# Hearing all 130 twice takes two minutes on two cores.
UTTERANCES_HEARD = int(os.environ.get("TENSORPREP_TEST_UTTERANCES", "12"))


@pytest.mark.filterwarnings("ignore:__array__")
def test_coco(run, real_data):
    own, folder = example("detection"), shutil.copytree(real_data / "annotated/coco", "coco")
    data, crowds = run(own.pipeline(folder, "coco", masks=True)), 0
    for part in ("train2017", "val2017"):
        coco = COCO(f"coco/annotations/instances_{part}.json")
        for image in coco.imgs.values():
            row, theirs = data.row(f"{part}/{image['file_name']}"), coco.imgToAnns[image["id"]]
            boxes = [[x, y, x + w, y + h] for x, y, w, h in (each["bbox"] for each in theirs)]
            assert torch.equal(row["objects.boxes"], torch.tensor(boxes).view(-1, 4))
            names = [coco.cats[each["category_id"]]["name"] for each in theirs]
            assert [data.classes[label] for label in row["objects.labels"]] == names
            for mask, each in zip(row["objects.masks"], theirs, strict=True):
                assert np.array_equal(mask, coco.annToMask(each))
            crowds += int(row["objects.iscrowd"].sum())
    assert (len(data), len(data.classes), crowds > 0) == (33, 80, True)
    for masks in (False, True):
        assert all(0 < loss < math.inf for loss in islice(own.losses(data, masks), 2))

    content = json.loads((path := Path("coco/annotations/instances_val2017.json")).read_text())
    content["annotations"][5]["bbox"][2] -= 1
    path.write_text(json.dumps(content))
    assert counts(run(own.pipeline(folder, "coco", masks=True))) == {"objects": 1, "augment": 1}


@pytest.mark.parametrize("task", ["object_detection", "instance_segmentation"])
def test_yolo(run, real_data, task):
    shutil.copytree(real_data / "annotated/yolo" / task, task)
    Path(task, "images").symlink_to(real_data / "annotated/yolo/images")
    data = run(example("detection").pipeline(task, "yolo", masks=task != "object_detection"))
    labels = (Path(task, name.replace("images", "labels")).with_suffix(".txt") for name in data.ids)
    lines = [path.read_text().splitlines() if path.exists() else [] for path in labels]
    assert [len(boxes) for boxes in data["objects.boxes"]] == [*map(len, lines)]
    print(f"{task}: {sum(map(len, lines))} objects in {data.summary['splits']}")
    assert (len(data), data.classes[0], [*data.summary["splits"]]) == (
        53,
        "person",
        ["train", "val"],
    )


def test_voc(run, real_data):
    data = run(real_data / "annotated/voc", type="voc")
    found = Counter(data.classes[label] for label in torch.cat(data["objects.labels"][:]))
    assert found == {"RBC": 4153, "WBC": 372, "Platelets": 361}
    assert data.summary["splits"] == {"train": 205, "val": 87, "test": 72}
    assert "Boxes of no area are dropped: 2" in said(data.summary)


def test_segmentation(run, real_data):
    own, folder = example("segmentation"), real_data / "annotated/yolo"
    data = run(own.pipeline(folder, "semantic_segmentation/masks"))
    assert len(data) == 53
    for name, mask in zip(data.ids, data["mask"], strict=True):
        path = folder / name.replace("images", "semantic_segmentation/masks")
        assert {*mask.unique().tolist()} <= {*np.unique(Image.open(path.with_suffix(".png")))}
    torch.manual_seed(0)
    first, *_, last = own.losses(data)
    print(f"loss {first:.2f} -> {last:.2f}")
    assert last < first


def test_spoken_digits(run, real_data):
    own, folder = example("spoken_digits"), real_data / "audio/digits"
    data = run(own.pipeline(folder))
    places = {
        (name.split("_")[1], split) for name, split in zip(data.ids, data.splits, strict=True)
    }
    assert (len(data), len(places), len(dict(places))) == (3000, 6, 6)
    assert [data.classes[n] for n in data.labels] == [Path(name).name[0] for name in data.ids]
    for row in range(0, 3000, 100):
        wave = librosa.util.fix_length(librosa.load(folder / data.ids[row], sr=None)[0], size=8000)
        power = librosa.feature.melspectrogram(y=wave, sr=8000, n_fft=200, hop_length=80, n_mels=40)
        expected = librosa.power_to_db(power, top_db=None)
        np.testing.assert_allclose(data["spectrogram"][row], expected, atol=0.01)
    torch.manual_seed(0)
    print(f"accuracy {(accuracy := own.accuracy(data)):.3f} on {sorted(places)}")
    assert accuracy > 0.5


def test_speech(run, real_data):
    own, folder = example("speech"), real_data / "audio/an4"
    data = run(own.pipeline(folder))
    batches = [sounds for sounds, _ in data.loader()]
    assert sum(len(sounds.lengths) for sounds in batches) == 130
    assert max(sounds.values.numel() for sounds in batches) <= 480_000
    filled = sum(s.lengths.sum() for s in batches) / sum(s.values.numel() for s in batches)
    assert filled > 0.9

    lines = (folder / "etc/an4_test.transcription").read_text().splitlines()
    paths = (folder / "etc/an4_test.fileids").read_text().split()
    waves = (soundfile.read(folder / f"wav/{path}.wav", dtype="float32")[0] for path in paths)
    plain = [(torch.tensor(w), line.split(" (")[0]) for w, line in zip(waves, lines, strict=True)]
    both = [
        sorted(pairs, key=lambda pair: (pair[1], len(pair[0])))
        for pairs in (own.utterances(data), plain)
    ]
    ours, theirs = (own.word_error_rate(pairs[:: 130 // UTTERANCES_HEARD]) for pairs in both)
    print(f"{len(batches)} batches, {1 - filled:.1%} padding; rates {ours:.4f} and {theirs:.4f}")
    assert ours == theirs < 1


def test_video(run, real_data):
    own, folder = example("video"), shutil.copytree(real_data / "video/falls", "falls")
    (late := Path("falls/Subject 3/ADL/20.mp4")).rename("late.mp4")
    data = run(own.pipeline(folder))
    assert (data.classes, data["pool"].shape) == (["ADL", "Fall"], (7, 512))
    frames = data.table("frames")
    assert [*Counter(frames.parents).values()] == (2 * data["load.seconds"][:]).ceil().tolist()
    is_first = torch.tensor([parent == data.ids[0] for parent in frames.parents])
    torch.testing.assert_close(data["pool"][0], frames["embed"][is_first].mean(0))

    Path("late.mp4").rename(late)
    with av.open(late) as file:
        new = math.ceil(2 * (stream := file.streams.video[0]).duration * stream.time_base)
    expected = {"load": 1, "frames": 1, "embed": new, "pool": 1}
    print(f"{len(frames)} frames, and {new} of the new clip")
    assert counts(run(own.pipeline(folder))) == expected


def test_volumes(run, real_data):
    own = example("volumes")
    first, *_, last = own.losses(run(own.pipeline(real_data / "volumes/hippocampus")))
    assert last < 0.75 * first
