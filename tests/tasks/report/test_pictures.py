"""The pictures of rows that the report and the UI's summary show."""

from pathlib import Path

import numpy as np
from PIL import Image

import tensorprep as tp
from tensorprep.flows.explain.thumbnails import thumbnails
from tensorprep.tasks.data.pictures import painter
from tests.helpers import command
from tests.media import grey_frames, made, write_sound, write_video, write_voc


def shown(data):
    """The first row, once both pages are known to have pictures."""
    assert "![Samples](data:image/jpeg" in thumbnails(
        data._store, data.name, data._run, data._version
    )
    page = Path(command("report", data.name)["path"]).read_text()
    assert '<img src="data:image/jpeg' in page
    return np.asarray(painter(data)(0, 48))


def test_masks_and_boxes_lie_on_their_image(run):
    Image.new("RGB", (96, 80)).save(made("set/1.png"))
    np.save("set/1.npy", np.pad(np.ones((20, 20), np.uint8), [(60, 0), (76, 0)]))
    write_voc("set/1.xml", [("cat", [10, 10, 30, 40])], (96, 80))
    fields = {"image": "*.png", "mask": "*.npy", "objects": "*.xml"}
    expected = np.zeros((40, 48), bool)
    expected[30:, 38:] = expected[5:21, 5:16] = True
    expected[6:20, 6:15] = False
    data = run(tp.Pipeline(source={"path": "set", "fields": fields}))
    assert np.array_equal(shown(data).any(2), expected)


def test_a_sound_shows_its_pitch(run):
    rows = []
    for name, hertz in {"low": 300, "high": 4000}.items():
        write_sound(f"{name}/1.wav", hertz)
        data = run(tp.Pipeline(source=name, steps={"load": {}}))
        rows.append(shown(data).sum((1, 2)).argmax())
    assert rows[0] > 36 > 12 > rows[1]


def test_a_video_shows_its_middle(run):
    write_video("set/1.mp4", grey_frames(30))
    data = run(tp.Pipeline(source="set", steps={"load": {}, "frames": {"size": 16}}))
    assert abs(shown(data).mean() - (20 + 5 * 10)) < 2
