"""Small audio, video and annotation files whose right values are known."""

import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import soundfile

_H264 = {"crf": "4", "x264-params": "b-adapt=0:scenecut=0"}  # with frames out of their order


def tone(hertz=440, seconds=0.5, rate=16_000):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype("f4")


def made(path):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    return path


def write_sound(path, hertz=440, seconds=0.5, rate=16_000, **options):
    soundfile.write(path := made(path), tone(hertz, seconds, rate), rate, **options)
    return path


def write_encoded(path, codec, hertz=440, seconds=0.5, rate=44_100, **options):
    """Through FFmpeg."""
    with av.open(path := made(path), "w", options=options) as file:
        _add_sound(file, file.add_stream(codec, rate, layout="mono"), tone(hertz, seconds, rate))
    return path


def _add_sound(file, stream, values):
    frame = av.AudioFrame.from_ndarray(values[None], "flt", "mono")
    frame.rate, frame.pts = stream.rate, 0
    file.mux([*stream.encode(frame), *stream.encode()])


def grey_frames(count, start=0, size=(32, 48)):
    """Frame n has the level 20 + 5 n."""
    return [np.full((*size, 3), 20 + 5 * n, np.uint8) for n in range(start, start + count)]


def write_video(path, frames, times=None, hertz=None, setup=None, codec="libx264", **options):
    """Ten frames a second, unless `times` has theirs in milliseconds."""
    with av.open(path := made(path), "w", options=options) as file:
        stream = file.add_stream(codec, 10, options={"qmax": "2"} if codec == "mpeg4" else _H264)
        stream.height, stream.width = frames[0].shape[:2]
        tick = Fraction(1, 1000 if times else 10)
        stream.codec_context.time_base = tick
        sound = file.add_stream("aac", 16_000, layout="mono") if hertz else None
        if setup:
            setup(stream)
        for pixels, time in zip(frames, times or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = time, tick
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
        if sound:
            _add_sound(file, sound, tone(hertz, len(frames) / 10))
    return path


def write_coco(path, images, categories=None, size=None):
    """`images` has, by file name, each object's category, bbox and any further keys."""
    content = {"images": [], "annotations": []}
    for number, (name, objects) in enumerate(images.items()):
        content["images"].append({"id": 3 * number + 1, "file_name": name})
        content["images"][-1].update(zip(("width", "height"), size or (), strict=False))
        content["annotations"] += [
            {"image_id": 3 * number + 1, "category_id": category, "bbox": box, **dict(*more)}
            for category, box, *more in objects
        ]
    for number, annotation in enumerate(content["annotations"], 1):
        annotation["id"] = number
    named = (categories or {2: "cat", 17: "dog"}).items()
    content["categories"] = [{"id": number, "name": name} for number, name in named]
    made(path).write_text(json.dumps(content))


def write_voc(path, objects, size=(48, 40)):
    def element(tag, value):
        return f"<{tag}>{value}</{tag}>"

    corners = ("xmin", "ymin", "xmax", "ymax")
    parts = [element("size", "".join(map(element, ("width", "height"), size)))]
    for name, box in objects:
        inner = element("name", name) + element("bndbox", "".join(map(element, corners, box)))
        parts.append(element("object", inner))
    made(path).write_text(element("annotation", "".join(parts)))
