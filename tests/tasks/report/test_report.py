import gzip
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import tensorprep as tp
from tensorprep.tasks.report import vectors
from tests.helpers import (
    browser_page,
    cli,
    cli_json,
    command,
    computed,
    eventually,
    gc,
    small,
    write_photo,
    write_photos,
)

FASHION = Path("/usr/share/datasets/fashion-mnist")
MARKUP = "<img src=x onerror=\"document.title='ran'\"><b>{{7*7}}"


def report_of(data):
    return command("report", data.name)


def plant_faults(images, folder, scales):
    """`images` are (label, name, picture or file). Returns the copied pairs and swapped ids."""
    draws = random.Random(0)
    chosen, labels = draws.sample(range(len(images)), 40), sorted({i[0] for i in images})
    copies, swaps = set(), set()
    for number, (label, name, image) in enumerate(images):
        if number in chosen[:20]:
            label = draws.choice([other for other in labels if other != label])
            swaps.add(f"train/{label}/{name}")
        (path := folder / "train" / label / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(image, path) if isinstance(image, Path) else image.save(path)
        if number in chosen[20:]:
            (copy := folder / f"test/{label}/copy-{number}.jpg").parent.mkdir(
                parents=True, exist_ok=True
            )
            picture, scale = Image.open(path).convert("RGB"), draws.uniform(*scales)
            size = [round(side * scale) for side in picture.size]
            picture.resize(size).save(copy, quality=draws.randint(50, 85))
            copies.add(frozenset(str(file.relative_to(folder)) for file in (path, copy)))
    return copies, swaps


def assert_finds(report, copies, swaps):
    pairs = {
        frozenset((a, b)) for group in report["duplicates"] for a in group for b in group if a != b
    }
    doubted = swaps & set(report["suspect_labels"][:40])
    print(f"copies {len(pairs & copies)}, other pairs {len(pairs - copies)}, swaps {len(doubted)}")
    assert len(pairs & copies) >= 19
    assert len(pairs - copies) <= 5
    assert len(doubted) >= 15
    assert copies & pairs <= set(map(frozenset, report["duplicates"][: len(report["leaks"])]))


@pytest.mark.slow
def test_planted_faults_in_flowers(run, real_data, tmp_path):
    files = sorted((real_data / "flowers").glob("*/*.jpg"))
    faults = plant_faults(
        [(f.parent.name, f.name, f) for f in files], tmp_path / "flowers", (0.4, 0.9)
    )
    assert_finds(report_of(run("flowers")), *faults)


@pytest.mark.slow
@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_planted_faults_in_other_data_with_another_model(run, tmp_path):
    pixels, labels = (gzip.decompress(p.read_bytes()) for p in sorted(FASHION.glob("t10k-*")))
    pictures = np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 28, 28)[:1000]
    images = [(str(labels[8 + n]), f"{n}.png", Image.fromarray(p)) for n, p in enumerate(pictures)]
    faults = plant_faults(images, tmp_path / "fashion", (0.8, 2))
    pipeline = small("fashion", load={"size": 112}, embed={"model": "facebook/dinov2-small"})
    assert_finds(report_of(run(pipeline)), *faults)


@pytest.mark.slow
def test_the_page_works_offline_and_shows_text_as_text(run, tmp_path):
    photos = write_photos(tmp_path / "photos", 40, classes=("cat", MARKUP))
    shutil.copy(photos / "cat/0000.png", photos / MARKUP / f"{MARKUP}.png")
    (photos / "cat" / f"{MARKUP}.jpg").touch()
    run(small(photos))
    report = cli_json("report", "photos")
    assert (
        report["duplicates"]
        == report["label_conflicts"]
        == [[f"{MARKUP}/{MARKUP}.png", "cat/0000.png"]]
    )
    with browser_page() as page:
        troubles = []
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or troubles.append(r.url))
        page.on("pageerror", troubles.append)
        page.goto(Path(report["path"]).resolve().as_uri())
        assert page.locator("#plot .point").count() == 41
        assert page.locator(".legendtext").all_text_contents() == [MARKUP[:40], "cat"]
        page.locator("#plot .point").first.hover(force=True)
        page.wait_for_selector("#tip img:visible")
        assert ".png" in page.inner_text("#tip")
        assert page.locator(".group img").count() == 2
        assert f"cat/{MARKUP}.jpg" in page.inner_text("body")
        assert (page.title(), troubles) == ("photos: tensorprep report", [])


@pytest.mark.slow
def test_excluding_the_findings_recomputes_nothing(run, photos):
    Image.open(photos / "cat/0000.png").resize((96, 80)).save(photos / "cat/again.jpg", quality=80)
    report = report_of(first := run(small(photos)))
    assert report["duplicates"] == [["cat/0000.png", "cat/again.jpg"]]
    (spare,) = report["spare_copies"]
    Path("ids.txt").write_bytes(f"\ufeff{spare}\r\ngone.png\r\n".encode())
    for exclude in ([spare, "gone.png"], "ids.txt"):
        data = run(tp.Pipeline(**dict(small(photos)) | {"exclude": exclude}))
        assert (computed(data), set(first.ids) - set(data.ids)) == ([0, 0, 0], {spare})
        assert (data.summary["notes"], "gone.png" in data.summary["warnings"][0]) == (
            ["Excluded 1 row."],
            True,
        )
    assert (report_of(data)["duplicates"], report_of(data)["changes"]["removed"]) == ([], [spare])
    Path("ids.txt").write_text("")
    emptied = tp.Pipeline(**dict(small(photos)) | {"exclude": "ids.txt"})
    assert tp.plan(emptied, device=torch.device("cpu"))["notes"] == ["Excluded 0 rows."]


@pytest.mark.slow
def test_drift_is_told_from_growth(run, tmp_path):
    photos = write_photos(tmp_path / "photos", 100)
    run(small(photos))
    write_photos(photos, 30, start=100)
    assert report_of(run(small(photos)))["drift"]["drifts"] is False
    for seed in range(200, 230):
        Image.open(path := write_photo(photos / f"cat/{seed}.png", seed)).convert("L").save(path)
    assert report_of(run(small(photos)))["drift"]["drifts"] is True


@pytest.mark.slow
def test_the_report_is_a_cached_task_with_headlines_in_the_ui(server, run, photos):
    shutil.copy(photos / "cat/0000.png", photos / "dog/[copy](x).png")
    Path("p.yaml").write_text("source: photos\nreport: true\nsteps: {load: {size: 16}}")
    runs = [run("p.yaml").summary for _ in range(2)]
    tasks = [server.tasks(summary["flow_run_id"]) for summary in runs]
    (markdown,) = (
        a["data"]
        for a in server.of_run("artifacts", runs[1]["flow_run_id"])
        if a["type"] == "markdown"
    )
    assert "1 group of duplicates: 0 across splits, 1 with different labels" in markdown
    assert "report" not in tasks[1]
    assert (
        eventually(lambda: server.tasks(runs[1]["flow_run_id"]).get("report: cached")) == "Cached"
    )
    page = Path(runs[1]["report"]["path"])
    write_photos(photos, 1, start=50)
    assert "Linear probe on load" in cli("run", "p.yaml").stdout
    assert page.exists()
    gc()
    assert not page.exists()


def test_tables_get_the_parts_that_apply(run):
    draws = np.random.default_rng(0)
    lines = [
        f"r{n},{x:.8f},{3 * x + draws.normal(0, 0.1):.4f}"
        for n, x in enumerate(draws.normal(size=200))
    ]
    Path("t.csv").write_text("\n".join(["id,x,y", *lines, "odd,0.5,30", "far,9,27", "twin,9,27"]))
    report = report_of(run("t.csv", label="y"))
    assert (report["suspect_labels"][0], report["duplicates"]) == ("odd", [["far", "twin"]])
    assert set(report["outliers"][:2]) == {"far", "twin"}
    assert report["probes"]["normalise"]["metric"] == "R²"


@pytest.mark.slow
def test_texts_that_differ_by_a_slip_are_duplicates(run):
    texts = [
        "How do I reset my card's PIN number?",
        "how do i reset my cards PIN number",
        "How do I order a new card?",
    ]
    assert report_of(run(texts))["duplicates"] == [["0", "1"]]


@pytest.mark.parametrize("rows", [1, 2, 12])
def test_tiny_and_constant_data(run, rows):
    source = np.zeros((rows, 3, 8, 8), np.uint8), np.arange(rows) % 2
    report = report_of(run(tp.Pipeline(source=source, split={"train": 1})))
    assert sum(map(len, report["duplicates"])) == (rows if rows > 1 else 0)


def test_the_approximate_search_finds_copies():
    draws = np.random.default_rng(0)
    points = draws.normal(size=(6000, 32)).astype(np.float32)
    _, found = vectors.neighbours(
        np.concatenate([points, points + draws.normal(0, 0.05, points.shape)]), 5
    )
    assert np.mean(found[:6000, 0] == np.arange(6000, 12000)) > 0.99


def test_the_spare_copy_is_the_one_with_the_doubted_label(run):
    targets = torch.arange(200) % 2
    inputs = torch.randn(200, 4, generator=torch.Generator().manual_seed(0)) + 8 * targets[:, None]
    inputs[0] = inputs[199]
    report = report_of(run((inputs, targets)))
    assert (report["label_conflicts"], report["suspect_labels"]) == ([["0", "199"]], ["0"])
    assert report["spare_copies"] == ["0"]
