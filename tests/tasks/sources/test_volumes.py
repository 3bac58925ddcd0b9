"""NIfTI and DICOM, with MONAI and the scanner's own coordinates as oracles."""

import gzip
import json
import shutil
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import torch
from scipy.spatial.transform import Rotation
from torch.nn.functional import interpolate

import tensorprep as tp
from tensorprep.tasks.data.pictures import column_painters, painter
from tests.helpers import counts, refused, said, write_lines, write_photo
from tests.volumes import blob, write_case, write_nifti, write_series

OBLIQUE = np.eye(4)
OBLIQUE[:3, :3] = Rotation.from_euler("xyz", [10, 5, 20], True).as_matrix() * [0.8, -1.1, 2.3]
AFFINES = {
    "ras": np.diag([1.5, 1, 2, 1]),
    "lps": np.array([[-0.7, 0, 0, 30], [0, -0.7, 0, 12], [0, 0, 3, -5], [0, 0, 0, 1]]),
    "sagittal": np.array([[0, 0, -1.3, 9], [0.9, 0, 0, 1], [0, -1.2, 0, 4], [0, 0, 0, 1]]),
    "oblique": OBLIQUE,
    "sheared": np.array([[1, 0, 0, 0], [0, 1, 0.6, 0], [0, 0, 2, 0], [0, 0, 0, 1]]),
    "sheared back": np.array([[1, 0, 0, 0], [0, 1, -0.6, 0], [0, 0, 2, 0], [0, 0, 0, 1]]),
}


def pipeline(source, paired=False, **load):
    steps = {"scan": {"use": "load", **load}} | ({"mask": {"use": "load"}} if paired else {})
    return tp.Pipeline(
        source=source, steps=steps, name="volumes", max_rejected=1, split={"train": 1}
    )


@pytest.fixture
def run(run):
    """A plan does not foresee which rows a load rejects."""
    return partial(run, foreseen=False)


def rejected(data):
    return {row["id"]: row["reason"] for row in data.summary["rejected"]}


def by_monai(paths, spacing):
    from monai import transforms as t

    keys = [*paths]
    steps = [t.LoadImaged(keys, ensure_channel_first=True), t.Orientationd(keys, "RAS")]
    if spacing:
        steps.append(t.Spacingd(keys, spacing, mode=["bilinear", "nearest"][: len(keys)]))
    return {key: value.as_tensor() for key, value in t.Compose(steps)(paths).items()}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("spacing", [None, [1.07, 0.93, 1.71], [2.9, 2.3, 0.61]])
def test_volumes_and_masks_match_monais(run, spacing):
    for seed, (name, affine) in enumerate(AFFINES.items()):
        write_case(f"set/images/{name}.nii.gz", f"set/labels/{name}.nii", seed, affine=affine)
    data = run(pipeline("set", True, spacing=spacing))
    assert len(data) == (6 if spacing else 4)
    assert all("tilted" in reason for reason in rejected(data).values())
    for row in map(data.row, data.ids):
        mask = f"set/{row['id']}".replace("images", "labels").removesuffix(".gz")
        theirs = by_monai({"scan": f"set/{row['id']}", "mask": mask}, spacing)
        torch.testing.assert_close(row["scan"], theirs["scan"], atol=0.02, rtol=0)
        assert torch.equal(row["mask"], theirs["mask"][0].byte()), row["id"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_public_volumes_match_monais(run, real_data):
    folder, spacing = real_data / "volumes", [0.73, 1.31, 1.13]
    data = run(pipeline(folder / "hippocampus", True, spacing=spacing))
    assert len(data) == 40
    for row in map(data.row, data.ids):
        names = {"scan": row["id"], "mask": row["id"].replace("images", "labels")}
        theirs = by_monai({k: folder / "hippocampus" / n for k, n in names.items()}, spacing)
        assert (row["scan"] - theirs["scan"]).abs().max() < 1e-5 * row["scan"].max()
        assert torch.equal(row["mask"], theirs["mask"][0].byte())
    series = run(pipeline(folder / "dicom"), name="series")["scan"][0]
    slices = [pydicom.dcmread(path).pixel_array for path in sorted(folder.glob("dicom/*"))]
    assert torch.equal(series[0], torch.tensor(np.array(slices)).permute(2, 1, 0).flip(0, 1))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_sagittal_series_matches_monais(run):
    positions = [(3 - 2.0 * at, 1, 8) for at in range(6)]
    write_series(
        "set/a", blob(0, (6, 9, 7)), positions, ImageOrientationPatient=[0, 1, 0, 0, 0, -1]
    )
    ours = run(pipeline("set", spacing=[1.3, 0.4, 0.9]))["scan"][0]
    theirs = by_monai({"scan": "set/a"}, [1.3, 0.4, 0.9])["scan"]
    torch.testing.assert_close(ours, theirs, atol=0.02, rtol=0)


def test_a_series_is_ordered_by_position_rescaled_and_turned(run):
    values = blob(0, (5, 6, 4))
    write_series("set/a", values, slopes=[1, 2, 1, 0.5, 1])
    write_series("set/b", values[::-1], [(5, -7, 10 - 2.5 * n) for n in range(5)], name="IM{}")
    data = run(pipeline("set"))
    assert (data.ids, data.classes) == (["a", "b"], [])
    plain = torch.tensor(values).float().permute(2, 1, 0).flip(0, 1)[None]  # LPS to RAS
    assert torch.equal(data["scan"][0], plain * torch.tensor([1, 2, 1, 0.5, 1]) - 1024)
    assert torch.equal(data["scan"][1], plain - 1024)
    assert torch.equal(data.transform(["set/b"])[0], plain - 1024)
    spaced = run(pipeline("set", spacing=[0.75, 0.5, 1.25], clip=[-900, -100]))["scan"][1]
    assert torch.equal(spaced[..., ::2], (plain - 1024).clamp(-900, -100))


def test_a_tilted_series_is_straightened_or_rejected(run):
    """Each value is its voxel's place from front to back, so straight slices are all equal."""
    positions = [(0, 0.5 * at, 2.0 * at) for at in range(4)]
    values = np.array([np.tile(np.arange(20)[:, None] + at, 3) for at in range(4)], np.int16)
    write_series("set/tilted", values * 10, positions)
    write_series("set/plain", blob(0, (3, 4, 4)))
    assert "give the load step a `spacing:`" in rejected(run(pipeline("set")))["tilted"]
    inside = run(pipeline("set", spacing=[0.75, 0.5, 2])).row("tilted")["scan"][0, 0, 5:-5, :3]
    torch.testing.assert_close(inside, inside[:, :1].expand_as(inside))
    torch.testing.assert_close(inside.diff(dim=0), torch.full_like(inside[1:], -10))


def test_each_unfit_series_is_rejected_with_its_cause(run):
    values = blob(0, (4, 6, 6))
    write_series("set/good", values)
    write_series("set/gap", values, [(0, 0, z) for z in (0, 1, 2, 4)])
    write_series("set/echoes", values, [(0, 0, z) for z in (0, 0, 1, 1)])
    write_series("set/single", values[:1])
    write_series("set/scout", values[:2], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_series("set/frames", values, NumberOfFrames=2)
    write_series("set/cut", values + 1)
    Path("set/cut/0.dcm").write_bytes(Path("set/cut/0.dcm").read_bytes()[:-20])
    Path("set/empty.nii").write_bytes(b"0")
    whole = Path(write_nifti("set/short.nii.gz", blob(1))).read_bytes()
    Path("set/short.nii.gz").write_bytes(whole[:-200])
    header = nibabel.Nifti1Image(blob(2), np.eye(4)).header
    header.set_data_shape([30000] * 3)
    Path("set/huge.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(999)))
    data = run(pipeline("set"))
    assert (data.ids, data.summary["ignored"]) == (["good"], 1 + 2)
    causes = {"gap": "unevenly spaced, 1 to 2 mm", "echoes": "one place"}
    causes |= {"frames": "dcm2niix", "cut": "cannot be decoded", "empty.nii": "no NIfTI"}
    causes |= {"short.nii.gz": "cut short", "huge.nii.gz": "the limit is"}
    found = {name.partition("/")[0]: reason for name, reason in rejected(data).items()}
    assert found.keys() == causes.keys()
    assert [name for name, cause in causes.items() if cause not in found[name]] == []


def test_patients_share_a_split_and_stay_out_of_the_store(run):
    for number in range(24):
        patient = {
            "PatientName": f"Quillfeather^Ada{number // 3}",
            "PatientID": f"ZX9{number // 3}4417",
        }
        write_series(f"set/{number // 3}/{number}", blob(number, (2, 4, 4)), **patient)
    data = run(tp.Pipeline(source="set", split={"val": 0.3, "test": 0.3}, report=True))
    assert (data.classes, len({*data.splits})) == ([], 3)
    assert len({(name[0], split) for name, split in zip(data.ids, data.splits, strict=True)}) == 8
    assert "patient's name" not in said(data.summary)
    stored = b"".join(
        path.read_bytes() for path in Path(".tensorprep").rglob("*") if path.is_file()
    )
    assert b"Quillfeather" not in stored
    assert b"ZX904417" not in stored
    Path("set/0").rename("set/Quillfeather")
    assert "3 volumes hold the patient's name" in said(tp.plan("set"))


def test_decathlons_layout_needs_no_setting(run):
    for number in range(6):
        write_case(
            f"task/imagesTr/liver_{number}.nii.gz", f"task/labelsTr/liver_{number}.nii.gz", number
        )
    write_nifti("task/imagesTs/liver_9.nii.gz", blob(9))
    Path("task/imagesTr/._liver_0.nii.gz").write_bytes(b"\0\5\26\7")
    Path("task/dataset.json").write_text(json.dumps({"labels": {"0": "background", "1": "liver"}}))
    data = run("task")
    assert (len(data), data.classes, rejected(data)) == (6, ["background", "liver"], {})
    assert "1 file (test volumes without masks" in said(data.summary)
    assert "Not used" not in said(data.summary)
    scans, masks = next(iter(data.loader("train", patch=4)))
    assert torch.equal(masks, (scans[:, 0] > 700).long())
    assert painter(data)(0, 32).size[0] == column_painters(data)["mask"](0, 32).size[0] == 32

    write_nifti("task/labelsTr/liver_2.nii.gz", np.zeros((12, 10, 8), np.float32))
    assert counts(run("task")) == {"mask": 1}
    write_case("task/imagesTr/liver_7.nii.gz", "task/labelsTr/liver_7.nii.gz", 7)
    assert counts(run("task")) == {"scan": 1, "mask": 1}


@pytest.mark.parametrize(
    ("scans", "mask"),
    [
        (["imagesTr/a_{}_0000.nii.gz", "imagesTr/a_{}_0001.nii.gz"], "labelsTr/a_{}.nii.gz"),
        (["B_{0}/B_{0}_flair.nii", "B_{0}/B_{0}_t1ce.nii"], "B_{0}/B_{0}_seg.nii"),
        (["case_{}/imaging.nii.gz"], "case_{}/segmentation.nii.gz"),
        (
            ["sub-{0}/anat/sub-{0}_FLAIR.nii", "sub-{0}/anat/sub-{0}_T1w.nii"],
            "derivatives/manual/sub-{0}/anat/sub-{0}_dseg.nii",
        ),
        (["Task/imagesTr/{}.nii"], "Task/labelsTr/{}.nii"),
        (["volume-{}.nii"], "segmentation-{}.nii"),
        (["img/img00{}.NII"], "label/label00{}.nii.gz"),
        (["p{0}/p{0}_frame01.nii.gz"], "p{0}/p{0}_frame01_gt.nii.gz"),
    ],
)
def test_other_layouts_pair_up(run, scans, mask):
    for number in range(3):
        for channel, scan in enumerate(scans):
            write_nifti(f"set/{scan.format(number)}", blob(number) + channel)
        write_nifti(f"set/{mask.format(number)}", (blob(number) > 700).astype(np.int16))
    data = run("set")
    assert (len(data), data.classes, data.summary["ignored"]) == (3, [], 0)
    scan = data["scan"][:]
    assert torch.equal(
        scan - scan[:, :1], torch.arange(len(scans)).view(-1, 1, 1, 1).expand_as(scan)
    )
    assert torch.equal(data["mask"][:].bool(), scan[:, 0] > 700)


def test_masks_that_do_not_pair_stop_the_run():
    write_case("set/ct_1.nii", "set/drawn_mask_1.nii", 0)
    with refused("may be masks") as refusal:
        tp.plan("set")
    assert '"mask": "drawn_mask_*.nii"' in str(refusal.value)


def test_a_mask_is_laid_by_its_place_in_space(run):
    for seed, name in enumerate(["flipped", "cropped", "shifted", "bare", "blended", "absent"]):
        write_case(f"set/images/{name}.nii", mask := f"set/masks/{name}.nii", seed)
        image = nibabel.load(mask, mmap=False)
        values, affine = np.asarray(image.dataobj), image.affine.copy()
        affine[0, 3] += 3 * (name == "shifted")
        changed = {
            "flipped": image.as_reoriented([[1, -1], [0, 1], [2, -1]]),
            "cropped": image.slicer[2:9, 1:, :5],
            "blended": nibabel.Nifti1Image(values / 2, affine),
        }.get(name, nibabel.Nifti1Image(values, np.eye(4) if name == "bare" else affine))
        write_nifti(mask, np.asarray(changed.dataobj), changed.affine)
    Path("set/masks/absent.nii").unlink()
    data = run(pipeline("set", True))
    cropped, flipped = map(data.row, data.ids)
    assert torch.equal(flipped["mask"].bool(), flipped["scan"][0] > 700)
    inside = torch.zeros(12, 10, 8, dtype=torch.bool)
    inside[2:9, 1:, :5] = True
    assert torch.equal(cropped["mask"].bool(), (cropped["scan"][0] > 700) & inside)
    reasons = {name[7:-4]: reason for name, reason in rejected(data).items()}
    assert "the volume's affine" in reasons.pop("shifted")
    assert "the volume's affine" in reasons.pop("bare")
    assert "whole numbers" in reasons.pop("blended")
    assert reasons == {"absent": "it has no mask"}


def test_nifti_masks_pair_with_dicom_series(run):
    affine = np.array([[-0.75, 0, 0, -5], [0, -0.5, 0, 7], [0, 0, 2.5, 0], [0, 0, 0, 1]])
    for seed, name in enumerate("ab"):
        write_series(f"set/dicom/{name}", values := blob(seed, (3, 6, 4)))
        write_nifti(f"set/masks/{name}.nii.gz", (values.T > 700).astype(np.uint8), affine)
    fields = {"scan": "dicom/*/*.dcm", "mask": "masks/*.nii.gz"}
    for source in ("set", {"path": "set", "fields": fields, "label": "none"}):
        data = tp.run(pipeline(source, True), quiet=True, store=f"store{len(source)}")
        assert (len(data), data.summary["ignored"]) == (2, 0)
        assert torch.equal(data["mask"][:].bool(), data["scan"][:][:, 0] > 700 - 1024)


def test_labels_come_from_folders_tables_and_joins(run):
    for number in range(6):
        write_nifti(f"set/grade{number % 2}/{number}x.nii.gz", blob(number))
    assert run("set").classes == ["grade0", "grade1"]
    write_lines("ages.csv", ["file,age", *(f"{number}x,{40.5 + number}" for number in range(6))])
    joined = run(
        tp.Pipeline(
            source={"path": "set", "join": {"path": "ages.csv", "key": "file"}, "label": "age"}
        )
    )
    assert sorted(joined.labels.tolist()) == [40.5 + number for number in range(6)]
    write_lines("list.csv", ["scan,label", *(f"set/{name},c{name[7]}" for name in joined.ids)])
    listed = run(tp.Pipeline(source={"path": "list.csv", "type": "volume"}))
    assert (counts(listed), len(listed.classes)) == ({}, 6)


def test_headers_are_applied(run):
    values = blob(0, (4, 4, 4, 2))
    image = nibabel.Nifti2Image(values, np.diag([2000, 1000, 1000, 1]))
    image.header.set_xyzt_units("micron")
    image.header.set_slope_inter(0.5, 3)
    Path("set").mkdir()
    image.to_filename("set/a.nii")
    shutil.copyfile("set/a.nii", "new.nii")
    data = run(pipeline("set", spacing=1))
    assert torch.equal(data["scan"][0][:, ::2], torch.tensor(values).permute(3, 0, 1, 2) * 0.5 + 3)
    assert torch.equal(data.transform(["new.nii"])[0], data["scan"][0])


@pytest.mark.parametrize("stats", ["row", "fit", {"mean": [500, 1500], "std": [2, 4]}])
def test_normalise_goes_by_channel(run, stats):
    for seed in range(3):
        values = blob(seed, (2, 4 + seed, 2, 2)) + np.int16([0, 1000])
        write_nifti(f"set/{seed}.nii", values)
    steps = {"load": {}, "normalise": {"stats": stats}}
    data = run(tp.Pipeline(source="set", steps=steps, split={"train": 1}))
    every = torch.cat([row.flatten(1) for row in data["load"]], 1)
    for raw, scores in zip(data["load"], data["normalise"], strict=True):
        seen = raw.flatten(1) if stats == "row" else every
        mean, std = seen.mean(1), seen.std(1, correction=0)
        if isinstance(stats, dict):
            mean, std = torch.tensor(stats["mean"]), torch.tensor(stats["std"])
        torch.testing.assert_close(scores, (raw - mean.view(-1, 1, 1, 1)) / std.view(-1, 1, 1, 1))


def test_tiles_cut_a_volume_and_its_mask_alike(run):
    write_case("set/images/a.nii", "set/labels/a.nii", 0, (12, 10, 3))
    steps = {"scan": {"use": "load"}, "mask": {"use": "load"}}
    steps["tiles"] = {"input": ["scan", "mask"], "size": 8}
    data = run(tp.Pipeline(source="set", steps=steps))
    scans, masks = next(iter(data.loader(None, "tiles.scan", target="tiles.mask")))
    assert (scans.shape, masks.dtype) == ((4, 1, 8, 8, 8), torch.int64)
    assert torch.equal(scans[3, ..., :3], data["scan"][0][:, 4:, 2:])
    assert torch.equal(masks.bool(), scans[:, 0] > 700)
    steps["tiles"]["size"] = [8, 8]
    with refused(r"3 axes in space. Give it 3, as in \[8, 8, 1\]"):
        tp.plan(tp.Pipeline(source="set", steps=steps))


def test_a_mask_cannot_leave_its_volume(run):
    write_case("set/images/a.nii", "set/labels/a.nii", 0)
    steps = {"scan": {"use": "load"}, "mask": {"use": "load", "spacing": 2}}
    with refused("follows its volume"):
        tp.plan(tp.Pipeline(source="set", steps=steps))
    steps |= {"mask": {"use": "load", "follows": "scan"}, "coarse": {"use": "load", "spacing": 3}}
    with refused("'mask' does not fit 'coarse'"):
        run(tp.Pipeline(source="set", steps=steps)).loader(None, "coarse", target="mask")


def test_a_table_names_volumes_and_masks(run):
    for seed in range(3):
        write_case(f"a/{seed}.nii.gz", f"b/{seed}.nii.gz", seed)
    write_lines("cases.csv", ["scan,mask", *(f"a/{n}.nii.gz,b/{n}.nii.gz" for n in range(3))])
    data = run(tp.Pipeline(source={"path": "cases.csv", "fields": ["scan", "mask"]}))
    assert torch.equal(data["mask"][:].bool(), data["scan"][:][:, 0] > 700)


@pytest.mark.parametrize(
    ("scan", "mask", "fields"),
    [
        ("BraTS-GLI-0{0}-00{1}/x-t1c.nii", "BraTS-GLI-0{0}-00{1}/x-seg.nii", {}),
        ("sub-{0}/ses-{1}/sub-{0}_ses-{1}_T1w.nii", "derivatives/sub-{0}_ses-{1}_mask.nii", {}),
        (
            "sub-{0}/ses-{1}/t1.nii",
            "drawn/{0}-{1}.nii",
            {"scan": "sub-*/ses-*/t1.nii", "mask": "drawn/*-*.nii"},
        ),
    ],
)
def test_a_patients_visits_share_a_split(run, scan, mask, fields):
    for patient, visit in np.ndindex(10, 2):
        write_case(*(f"set/{n.format(patient, visit)}" for n in (scan, mask)), 2 * patient + visit)
    data = run(tp.Pipeline(source={"path": "set", "fields": fields}, split={"test": 0.5}))
    assert (len(data), data.classes, len({*data.splits})) == (20, [], 2)
    assert data.splits[::2] == data.splits[1::2]


def test_a_zipped_task_is_read_like_its_folder(run):
    for number in range(3):
        write_case(f"in/Task/imagesTr/{number}_0000.nii", f"in/Task/labelsTr/{number}.nii", number)
        write_nifti(f"in/Task/imagesTs/9{number}_0000.nii", blob(9 + number))
    Path("in/Task/dataset.json").write_text(json.dumps({"labels": {"background": 0, "spleen": 1}}))
    data = run(shutil.make_archive("task", "zip", "in"))
    assert (len(data), data.classes, rejected(data)) == (3, ["background", "spleen"], {})


def test_a_size_gives_all_volumes_one_shape(run):
    for seed, shape in enumerate([(12, 10, 8), (5, 9, 14)]):
        write_case(f"set/images/{seed}.nii", f"set/labels/{seed}.nii", seed, shape)
    whole, sized = (run(pipeline("set", True, size=size)) for size in (None, [7, 11, 3]))
    scans, masks = next(iter(sized.loader(None, "scan", target="mask")))
    for row in range(2):
        scan = interpolate(whole["scan"][row][None], (7, 11, 3), mode="trilinear")[0]
        torch.testing.assert_close(scans[row], scan, atol=0.02, rtol=0)
    mask = interpolate(whole["mask"][1][None, None], (7, 11, 3), mode="nearest-exact")[0, 0]
    assert torch.equal(masks[1, ..., ::2], mask[..., ::2].long())  # the middle slice is a tie
    assert next(iter(whole.loader(None, "scan", target="mask", bucket=True)))[1].ndim == 4


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_mask_differs_from_monais_only_between_two_equally_near_voxels(run):
    """At 1.5 times the spacing, every other voxel is such a tie, which MONAI's rounding decides."""
    write_case("set/images/a.nii", "set/labels/a.nii", 0, (35, 9, 9), np.eye(4))
    ours = run(pipeline("set", True, spacing=[1.5, 1, 1]))["mask"][0]
    theirs = by_monai({"scan": "set/images/a.nii", "mask": "set/labels/a.nii"}, [1.5, 1, 1])
    assert torch.equal(ours[::2], theirs["mask"][0, ::2].byte())
    stored = torch.tensor(blob(0, (35, 9, 9)) > 700).byte()
    for at in range(1, len(ours) - 1, 2):
        assert any(torch.equal(ours[at], stored[int(1.5 * at) + side]) for side in (0, 1))


@pytest.mark.parametrize(
    "name",
    [
        "{kind}/sub-{0}/t{1}.nii",
        "{kind}/HGG_1{0}_1/x_t{1}.nii",
        "{kind}/liver_1{0}_000{1}.nii",
        "{kind}/sub-{0}_ses-{1}_T1w.nii",
        "{kind}/BraTS-GLI-0{0}-00{1}.nii",
    ],
)
def test_a_patients_scans_share_a_split_beside_any_stray_file(run, name):
    names = {name.format(p, n, kind="ab"[p % 2]): p for p, n in np.ndindex(10, 2)}
    for seed, path in enumerate([*names, "a/phantom/t.nii"]):
        write_nifti(f"set/{path}", blob(seed, (2, 2, 2)))
    data = run(tp.Pipeline(source="set", split={"test": 0.5}))
    found = {(names.get(name), split) for name, split in zip(data.ids, data.splits, strict=True)}
    assert (data.classes, len(found), len({*data.splits})) == (["a", "b"], 10 + 1, 2)


def test_a_second_volume_has_to_follow_the_first(run):
    write_case("set/1_ct.nii", "set/1_mask.nii", 0, affine=np.eye(4))
    write_nifti("set/1_pet.nii", blob(0), nibabel.affines.from_matvec(np.eye(3), [3, 0, 0]))
    source = {"path": "set", "fields": {name: f"*_{name}.nii" for name in ("ct", "pet", "mask")}}
    steps = {
        "ct": {"use": "load"},
        "pet": {"use": "load"},
        "mask": {"use": "load", "follows": "ct"},
    }
    apart = run(tp.Pipeline(source=source, steps=steps))
    with refused("'mask' does not fit 'pet'"):
        apart.loader(None, "pet", target="mask")
    for options in ({"patch": 4}, {"target": "mask"}):
        with refused("may lie on different grids"):
            apart.loader(None, ["ct", "pet"], **options)
    steps["pet"]["follows"] = "ct"
    data = run(tp.Pipeline(source=source, steps=steps))
    inputs, _ = next(iter(data.loader(None, ["ct", "pet"], target="mask", patch=[12, 4, 4])))
    assert torch.equal(inputs["pet"][:, :, 3:], inputs["ct"][:, :, :-3])
    assert not inputs["pet"][:, :, :3].any()


def test_images_beside_their_series_stop_the_run():
    for number in range(6):
        write_photo(f"set/png/{number}.png", number)
        write_series(f"set/dicom/{number}", blob(number, (9, 4, 4)))
    with refused('type: "images"'):
        tp.plan("set")
