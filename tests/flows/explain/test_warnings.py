"""What would surprise a user is said, in a run and in its plan."""

import shutil
from pathlib import Path

import pytest
import torch

import tensorprep as tp
from tests.helpers import PIXELS_ONLY, command, refused, write_photo, write_photos


def pixels(source="photos", **settings):
    return tp.Pipeline(source=source, steps=PIXELS_ONLY, **settings)


def said(run, target, word, **options):
    """The warnings with that word, which the plan gives too."""
    summaries = tp.plan(target, **options), run(target, **options).summary
    planned, given = ([w for w in summary["warnings"] if word in w] for summary in summaries)
    assert planned == given
    return given


def test_rows_that_have_gone(run, photos):
    run(pixels())
    for name in ("cat/0000.png", "cat/0002.png"):
        (photos / name).unlink()
    assert said(run, pixels(), "gone") == []
    (photos / "cat").rename(photos / "kitten")
    for path in sorted(photos.glob("dog/*"))[:6]:
        write_photo(path, int(path.stem) + 100)
    assert said(run, pixels(), "gone") == []
    shutil.rmtree(photos / "dog")
    write_photos(photos, 20, start=200, classes=["kitten"])
    (warning,) = said(run, pixels(max_removed=1), "gone")
    assert warning.startswith("12 of the previous version's 22 rows have gone (55%), such as dog/")


def test_an_edit_of_a_table_removes_no_row(run):
    def table(rows, gain):
        Path("t.csv").write_text("x\n" + "".join(f"{gain * n}.5\n" for n in range(rows)))
        return said(
            run,
            tp.Pipeline(source="t.csv", steps={"load": {}}, keep_splits=False),
            "gone",
            max_removed=1,
        )

    assert table(50, 1) == table(45, 77) == []
    assert table(20, 77)[0].startswith("25 of the previous version's 45 rows")


def test_max_removed_keeps_the_latest_version(run, photos):
    whole = run(pixels(max_removed=0.25))
    paths = sorted(photos.glob("*/*"))
    for path in paths[:7]:
        path.rename(path.name)
    write_photos(photos, 2, start=50)
    assert "would fail: 7 of" in tp.plan(pixels(max_removed=0.25))["warnings"][-1]
    with pytest.raises(tp.TensorprepError, match=r"7 of .* 24 rows have gone.*max_removed: 0.25"):
        run(pixels(max_removed=0.25))
    assert tp.open("photos").version == whole.version
    Path(paths[0].name).rename(paths[0])
    assert len(run(pixels(max_removed=0.25))) == 20


def test_half_of_the_rows_may_go_by_default(run, photos):
    whole = run(pixels())
    for path in sorted(photos.glob("*/*"))[:13]:
        path.unlink()
    for pipeline in (pixels(), pixels({"path": "photos", "ignore": "dog/0023.png"})):
        with pytest.raises(tp.TensorprepError, match=r"13 of .*max_removed: 0.5.*--max-removed 1"):
            run(pipeline)
    assert tp.open("photos").version == whole.version
    Path("p.yaml").write_text("name: photos\nsource: photos\nsteps: {load: {}}\nmax_removed: 0\n")
    assert "would fail" in command("plan", "p.yaml")["warnings"][-1]
    assert command("run", "p.yaml", "--max-removed", 1)["rows"] == 11
    with refused("from 0 to 1"):
        tp.plan("p.yaml", max_removed=50)


@tp.step(per_row=True)
def picky(image):
    if image[0, 0, 0] % 4:
        raise tp.Reject("it is not wanted")
    return image


@pytest.mark.parametrize(
    "edit",
    [
        {"exclude": [f"{('cat', 'dog')[n % 2]}/{n:04}.png" for n in range(20)]},
        {"source": {"path": "photos", "ignore": ["cat", "dog/000*"]}},
        {"source": "photos/cat"},
        {"steps": PIXELS_ONLY | {"picky": picky}, "max_rejected": 1},
    ],
)
def test_rows_that_an_edit_leaves_out_are_not_lost(run, photos, edit):
    settings = {"source": "photos", "name": "photos", "steps": PIXELS_ONLY, "max_removed": 0}
    run(tp.Pipeline(**settings))
    data = run(tp.Pipeline(**settings | edit), foreseen=False)
    assert len(data) <= 12
    assert "gone" not in " ".join(data.summary["warnings"])


def test_a_stump_in_memory_is_a_loss_but_other_data_is_not(run):
    rows = torch.arange(200.0).view(100, 2)
    run(tp.Pipeline(source=rows))
    assert len(run(tp.Pipeline(source=rows, exclude=[*map(str, range(60))]))) == 40
    with pytest.raises(tp.TensorprepError, match="30 of the previous version's 40 rows"):
        run(tp.Pipeline(source=rows[:70], exclude=[*map(str, range(60))]))
    assert len(run(tp.Pipeline(source=-rows[:10]))) == 10


def test_empty_cells_are_not_taken_for_nan(run):
    Path("t.csv").write_text("x,y\n" + "".join(f"{n}.5,{n % 3 or ''}\n" for n in range(30)))
    assert said(run, "t.csv", "NaN") == []


def test_a_name_changes_hands_only_when_that_is_asked_for(run, tmp_path):
    torch.save(torch.rand(20, 3), "rows.pt")
    run("rows.pt")
    Path("rows.yaml").write_text("source: rows.pt\nexclude: ['3']\n")
    assert said(run, "rows.yaml", "hands") == []
    Path("rows.yaml").write_text("source: rows.pt\nexclude: ['3', '4']\n")
    assert said(run, "rows.yaml", "hands") == []
    for other in ("rows.pt", tp.Pipeline(source="rows.pt")):
        with refused(r"belongs to .*rows\.yaml.*--name rows"):
            run(other)
    assert len(tp.open("rows")) == 18
    assert len(tp.preview("rows.pt", 4, quiet=True)) == 4
    assert str(tmp_path / "rows.yaml") in said(run, "rows.pt", "hands", name="rows")[0]
    run(tp.Pipeline(source="rows.pt", exclude=["3"]))
    assert "fail: The name 'rows' belongs to a tp.Pipeline" in tp.plan("rows.pt")["warnings"][-1]
    torch.save(torch.rand(20, 3), "other.pt")
    assert len(said(run, "other.pt", "hands", name="rows")) == 1


def test_a_frozen_fit_is_replaced_only_by_a_refit(run, photos):
    def frozen(size):
        steps = {"load": {"size": size}, "normalise": {"stats": "fit", "freeze": True}}
        return tp.Pipeline(source=photos, steps=steps)

    first = run(frozen(8))
    with pytest.raises(tp.TensorprepError, match=r"frozen fit of 'normalise'.*--refit"):
        run(frozen(4))
    assert run(frozen(8)).version == first.version
    assert run(frozen(4), refit=True).version == run(frozen(4)).version != first.version
    assert run(frozen(8)).version == first.version


def test_classes_that_are_spelled_nearly_alike_have_to_be_confirmed(tmp_path):
    write_photos(tmp_path / "photos", 8, classes=["Cat", "cat."])
    assert 'source `classes: ["Cat", "cat."]`' in tp.plan(pixels())["warnings"][-1]
    confirmed = pixels({"path": "photos", "classes": ["Cat", "cat."]})
    assert "would fail" not in " ".join(tp.plan(confirmed)["warnings"])
