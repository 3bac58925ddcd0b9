import os
import shutil
import unicodedata

import pytest
from torchvision.datasets import ImageFolder

import tensorprep as tp
from tests.helpers import PIXELS_ONLY, computed, write_photo, write_photos


def pixels(source, **settings):
    return tp.Pipeline(source=source, steps=PIXELS_ONLY, **settings)


def test_classes_and_labels_are_those_of_image_folder(run, tmp_path):
    folder = write_photos(tmp_path / "p", 20, classes=("b", "B", "a b", "10", "ü"))
    data, reference = run(pixels(folder)), ImageFolder(folder)
    assert data.classes == reference.classes
    expected = {os.path.relpath(path, folder): label for path, label in reference.samples}
    assert dict(zip(data.ids, data.labels.tolist(), strict=True)) == expected


def test_split_folders_share_one_class_map(run, tmp_path):
    names = [
        "Train/b/1.png",
        "Train/c/2.png",
        "validation/a/3.png",
        "validation/c/4.png",
        "test/5.png",
    ]
    for seed, name in enumerate(names):
        write_photo(tmp_path / "p" / name, seed)
    data = run(pixels("p"))
    found = [(data.row(name)["split"], int(data.row(name)["label"])) for name in names]
    assert found == [("train", 1), ("train", 2), ("val", 0), ("val", 2), ("test", -1)]
    assert data.summary["warnings"] == ["These classes have no training rows: a."]


def test_neither_a_class_nor_a_file_called_train_is_a_split(run, tmp_path):
    write_photos(tmp_path / "vehicles", 6, classes=("bus", "train"))
    assert run(pixels("vehicles")).classes == ["bus", "train"]
    for seed in range(8):
        write_photo(tmp_path / f"flat/test_{seed}.png", seed)
    flat = run(pixels("flat", split={"train": 1}))
    assert (flat.classes, set(flat.splits), set(flat.labels.tolist())) == ([], {"train"}, {-1})


def test_clutter_is_counted_and_never_a_class(run, photos):
    write_photo(photos / ".ipynb_checkpoints/a.png", 100)
    write_photo(photos / "__MACOSX/cat/a.png", 101)
    write_photo(photos / "cat/._b.png", 102)
    (photos / "notes").mkdir()
    (photos / "notes/cars.txt").write_text("BMW and others")
    (photos / "empty").mkdir()
    os.mkfifo(photos / "cat/pipe.png")
    data = run(pixels(photos), store=photos / "cache")
    assert (data.classes, len(data), data.summary["ignored"]) == (["cat", "dog"], 24, 5)
    assert run(pixels(photos), store=photos / "cache").summary["ignored"] == 5


def test_odd_names_nesting_and_links(run, photos, tmp_path):
    decomposed = unicodedata.normalize("NFD", "cat/café 한국.PNG")
    for seed, name in enumerate([decomposed, "cat/deep/er/x.JPG", "dog/bare", "dog/a.txt"], 100):
        write_photo(photos / name, seed, format="PNG")
    write_photo(photos / os.fsdecode(b"dog/latin\xe9.png"), 110)
    (photos / "bird").symlink_to(write_photo(tmp_path / "elsewhere/b.png", 111).parent)
    (photos / "cat/loop").symlink_to(photos)
    (photos / "cat/up").symlink_to(tmp_path)
    (photos / "cat/gone.png").symlink_to("nowhere")
    data = run(pixels(photos))
    extra = {
        "cat/café 한국.PNG",
        "cat/deep/er/x.JPG",
        "dog/bare",
        "dog/a.txt",
        r"dog/latin\xe9.png",
    }
    assert extra | {"bird/b.png"} < set(data.ids)
    assert (len(data), data.classes) == (30, ["bird", "cat", "dog"])
    assert data.row(decomposed)["label"] == 1
    assert data.summary["rejected"] == [{"id": "cat/gone.png", "reason": "it is a broken link"}]


def test_both_spellings_of_a_name_keep_their_rows(run, tmp_path):
    for seed, form in enumerate(["NFC", "NFD"]):
        write_photo(tmp_path / "p" / unicodedata.normalize(form, "é.png"), seed)
    assert len(set(run(pixels("p")).ids)) == len(os.listdir("p"))


def test_bad_files_are_rejected_by_name_and_only_tried_once(run, photos):
    (photos / "cat/empty.jpg").touch()
    (photos / "cat/page.jpg").write_text("<html>404</html>")
    cut = write_photo(photos / "dog/cut.jpg", 100, (200, 200))
    cut.write_bytes(cut.read_bytes()[:2000])
    write_photo(photos / "dog/huge.png", 101, (300, 300))
    write_photo(photos / "loose.png", 102)
    limited = pixels({"path": photos, "max_pixels": 50_000})
    first = run(limited, foreseen=False)
    rejected = {row["id"]: row["reason"] for row in first.summary["rejected"]}
    assert rejected == {
        "cat/empty.jpg": "the file is empty",
        "cat/page.jpg": "it is not an image in a supported format",
        "dog/cut.jpg": "the JPEG is truncated",
        "dog/huge.png": "it has 90,000 pixels, over the limit of 50,000 "
        "(the source's `max_pixels`)",
        "loose.png": "it is outside the class folders; move it into one, or use `--label none`",
    }
    assert (len(first), computed(first)) == (24, [24])
    assert run(limited).summary["rejected"] == first.summary["rejected"]
    assert computed(run(pixels(photos))) == [1]
    assert run(limited).version == first.version


@pytest.mark.parametrize(
    ("good", "bad", "limit", "fails"),
    [
        (3, 3, None, False),
        (3, 4, None, True),
        (40, 11, None, True),
        (40, 11, 0.3, False),
        (9, 1, 0, True),
    ],
)
def test_too_many_rejections_leave_latest_alone(run, tmp_path, good, bad, limit, fails):
    folder = write_photos(tmp_path / "p", good - 1)
    before = run(pixels(folder))
    write_photos(folder, 1, start=good)
    for number in range(bad):
        (folder / f"cat/bad{number}.png").touch()
    if fails:
        with pytest.raises(tp.TensorprepError, match=f"{bad} of {good + bad} rows are rejected"):
            run(pixels(folder, max_rejected=limit))
    else:
        run(pixels(folder, max_rejected=limit))
    assert (tp.open("p").version == before.version) == fails


def test_warnings_about_classes_and_splits(run, tmp_path):
    for seed, name in enumerate(["train/2/a.png", "train/10/b.png", "train/2/c.png"]):
        write_photo(tmp_path / "p" / name, seed)
    assert "text order (10, 2)" in run(pixels("p")).summary["warnings"][0]
    write_photo(tmp_path / "p/train/1/d.png", 9)
    shutil.copytree("p/train/10", "p/val/10")
    (tmp_path / "p/val/2").mkdir()
    os.rename("p/train/2/c.png", "p/val/2/c.png")
    warnings = "\n".join(run(pixels("p")).summary["warnings"])
    assert "straddle the splits (1 row), such as val/10/b.png and train/10/b.png" in warnings
    assert "shifted since the previous version: 10 0 -> 1, 2 1 -> 2" in warnings
    assert "1 row moved to another split" in warnings
    pinned = run(pixels({"path": "p", "classes": [1, 2, 10]}))
    assert (pinned.classes, pinned.row("val/10/b.png")["label"]) == (["1", "2", "10"], 2)
    with pytest.raises(tp.TensorprepError, match="does not list: 10"):
        run(pixels({"path": "p", "classes": [1, 2]}))
