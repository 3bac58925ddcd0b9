import os
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorprep as tp
from tensorprep.errors import Reject
from tensorprep.storage.children import ChildWriter
from tensorprep.tasks.codecs.media.video import open_video
from tensorprep.tasks.steps import frames as frames_step
from tests.helpers import command, counts, gc, refused, verify, write_photo
from tests.media import grey_frames, write_sound, write_video


def pictures(path, per_second):
    with open(path, "rb") as file, open_video(file) as video:
        return [own for own, times in video.pictures(per_second) for _ in range(times)]


def numbers(frames):
    """Of `grey_frames`."""
    return [round((float(np.asarray(frame).mean()) - 20) / 5) for frame in frames]


def clips(source="clips", **settings):
    steps = {"load": {}, "frames": {"per_second": 2, "size": 16} | settings, "pool": {}}
    return tp.Pipeline(source=source, steps=steps, name="clips", max_rejected=0.9)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.mkv", "libx264"),
        ("a.ts", "libx264"),
        ("a.webm", "libvpx-vp9"),
        ("a.avi", "mpeg4"),
        ("a.avi", "libx264"),
    ],
)
def test_frames_are_those_that_show_at_their_times(name, codec):
    write_video(name, grey_frames(25), codec=codec)
    assert numbers(pictures(name, 2)) == [0, 5, 10, 15, 20]
    assert numbers(pictures(name, 3)) == [0, 3, 6, 10, 13, 16, 20, 23]
    assert numbers(pictures(name, 10)) == list(range(25))
    assert numbers(pictures(name, 20))[:5] == [0, 0, 1, 1, 2]
    assert numbers(pictures(name, 0.01)) == [0]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_frame_rate(name):
    write_video(name, grey_frames(7), [0, 50, 100, 150, 2000, 2600, 3100])
    assert numbers(pictures(name, 2))[:7] == [0, 3, 3, 3, 4, 4, 5]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_clip_that_starts_late(name):
    write_video(name, grey_frames(10), range(5000, 6000, 100))
    with open(name, "rb") as file, open_video(file) as video:
        assert video.seconds() == pytest.approx(1, abs=0.11)
    assert numbers(pictures(name, 2)) == [0, 5]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_rotation(quarters, mirrored):
    picture = np.zeros((32, 48, 3), np.uint8)
    picture[:16, :16] = 255
    write_video("a.mp4", [picture], setup=lambda s: s.set_display_rotation(90 * quarters, mirrored))
    shown = np.rot90(picture, quarters)[:, :: -1 if mirrored else 1]
    assert np.array_equal(pictures("a.mp4", 1)[0] > 128, shown > 128)


def test_pixels_that_are_not_square_and_colours_of_hd():
    def setup(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    write_video("a.mp4", grey_frames(1), setup=setup)
    assert pictures("a.mp4", 1)[0].shape == (32, 96, 3)

    # The same stored values are another red under BT.709.
    red = [np.full((32, 48, 3), (200, 30, 30), np.uint8)]
    write_video("sd.mp4", red)
    write_video("hd.mp4", red, setup=lambda s: setattr(s.codec_context, "colorspace", 1))
    assert pictures("sd.mp4", 1)[0][0, 0].tolist() == pytest.approx([200, 30, 30], abs=3)
    assert pictures("hd.mp4", 1)[0][0, 0].tolist() != pytest.approx([200, 30, 30], abs=9)


def noise(count):
    return list(np.random.default_rng(0).integers(0, 256, (count, 32, 48, 3), np.uint8))


@pytest.mark.parametrize("name", ["a.mp4", "fast.mp4", "a.mkv", "a.avi"])
def test_a_file_that_is_cut_short(name):
    write_video(name, noise(40), **{"movflags": "faststart"} if "fast" in name else {})
    os.truncate(name, os.path.getsize(name) * 2 // 3)
    with pytest.raises(Reject, match=r"cut short|cannot be decoded"):
        pictures(name, 1)


def test_damage_that_the_decoder_would_patch_up():
    whole, told = write_video("whole.mp4", noise(9)).read_bytes(), []
    for at in range(len(whole) // 4, len(whole) * 3 // 4, len(whole) // 20):
        Path("a.mp4").write_bytes(whole[:at] + bytes(range(200)) + whole[at + 200 :])
        try:
            pictures("a.mp4", 1)
        except Reject as reason:
            told.append(str(reason))
    assert any("is damaged at" in reason for reason in told)


@pytest.mark.slow
def test_a_run(run):
    for n in range(3):
        write_video(f"clips/{'ab'[n % 2]}/{n}.mp4", grey_frames(10 + 5 * n, 10 * n))
    content = bytearray(write_video("clips/a/damaged.mp4", noise(40)).read_bytes())
    content[len(content) // 2 : len(content) // 2 + 5000] = bytes(5000)
    Path("clips/a/damaged.mp4").write_bytes(content)
    write_sound("clips/a/sound.mp4", format="WAV")
    data = run(clips(), foreseen=False)
    assert [row["id"] for row in data.summary["rejected"]] == ["a/damaged.mp4", "a/sound.mp4"]
    assert data["load.seconds"][:].tolist() == [1, 2, 1.5]
    assert (data["load.rate"][0], data["load.size"][0].tolist()) == (10, [32, 48])
    assert numbers(data["frames"][:]) == [0, 5, 20, 25, 30, 35, 10, 15, 20]
    assert data.table("frames").labels.tolist() == [0] * 6 + [1] * 3
    torch.testing.assert_close(data.transform(["clips/b/1.mp4"], "pool")[0], data["pool"][2])

    write_video("clips/b/new.mp4", grey_frames(8, 1))
    assert counts(run(clips())) == {"load": 1, "frames": 1, "pool": 1}
    assert counts(run(clips(shutil.make_archive("packed", "zip", "clips")))) == {}
    assert numbers(run(clips("packed.zip", size=8), foreseen=False)["frames"][:2]) == [0, 5]
    gc()
    assert verify()["ok"]


def test_frames_are_stored_as_they_come(run, monkeypatch):
    held, put_away = [], ChildWriter.put_away
    monkeypatch.setattr(frames_step, "_BYTES_HELD", 4 * 3 * 32 * 48)
    monkeypatch.setattr(ChildWriter, "put_away", lambda w, b: held.append(len(b)) or put_away(w, b))
    write_video("clips/a.mp4", grey_frames(10))
    assert numbers(run(clips(per_second=10, size="native"))["frames"][:]) == list(range(10))
    assert held == [4, 4, 2]
    monkeypatch.setattr("tensorprep.tasks.core.operation.MAX_CHILDREN", 99)
    with refused("over 99 children"):
        run(clips(per_second=100))
    assert held == [4, 4, 2]


@pytest.mark.slow
def test_the_usual_steps_give_the_model_what_it_gets_of_a_photo(run):
    from PIL import Image

    write_video("clips/a.mp4", [np.asarray(Image.open(write_photo("x.png", 1, (320, 240))))])
    Path("photos").mkdir()
    Image.fromarray(pictures("clips/a.mp4", 1)[0]).save("photos/a.png")
    data = run(command("init", "clips")["path"])
    assert tp.plan("clips")["version"] == data.version
    torch.testing.assert_close(data["pool"][0], run("photos")["embed"][0])


def test_frames_need_a_video(photos):
    with refused("needs the load of a video"):
        tp.plan(clips(photos))
