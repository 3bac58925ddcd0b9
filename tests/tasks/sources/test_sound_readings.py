"""A row holds the sound that its file, or its line of a manifest, means."""

import json
import pickle
import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

import tensorprep as tp
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.memo import hash_file
from tensorprep.tasks.core import samples as clip
from tensorprep.tasks.core.samples import detached, sample_keys
from tensorprep.tasks.sources.registry import AnySourceSpec
from tensorprep.tasks.sources.scanning import scan_source
from tests.helpers import counts, refused, said, settle, write_lines
from tests.media import grey_frames, made, tone, write_encoded, write_sound, write_video
from tests.tasks.sources.test_audio import decoded, loads, pitch

PITCHES = [300, 500, 700, 900]


def write_scale(path, rate=16_000):
    """Two seconds of each pitch."""
    values = np.concatenate([tone(hertz, 2, rate) for hertz in PITCHES])
    if not path.endswith(("m4a", "mka")):
        subtype = {"format": "OGG", "subtype": "OPUS"} if path.endswith("opus") else {}
        soundfile.write(made(path), values, rate, **subtype)
        return
    with av.open(made(path), "w") as file:
        stream = file.add_stream("aac" if path.endswith("m4a") else "flac", rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(values[None], "flt", "mono")
        frame.rate, frame.pts = rate, 0
        file.mux([*stream.encode(frame), *stream.encode()])


def manifest(*rows, **source):
    write_lines("set/list.jsonl", map(json.dumps, rows))
    return loads({"path": "set/list.jsonl", "type": "audio"} | source)


def scanned(path, **settings):
    return scan_source(AnySourceSpec(path=path, **settings), Index(None), Path())


@pytest.mark.parametrize(
    ("name", "rate"),
    [
        ("a.wav", 44_100),
        *((f"a.{end}", 16_000) for end in ("flac", "mp3", "ogg", "opus", "m4a", "mka")),
    ],
)
def test_a_manifest_names_parts(run, name, rate):
    write_scale(f"set/{name}", rate)
    data = run(
        manifest(
            *({"file": name, "offset": 2 * n, "duration": 1.5, "start": "May"} for n in range(4))
        )
    )
    parts = decoded(f"set/{name}")[: 4 * 32_000].reshape(4, -1)[:, :24_000]
    assert [pitch(wave) for wave in data["load"]] == PITCHES
    assert np.abs(np.stack(data["load"][:]) - parts)[:, 200:-200].max() < 0.02
    assert len(set(data.splits)) == 1


def test_starts_and_ends_and_what_an_edit_computes(run):
    write_scale("set/a.wav")
    rows = [{"file": "a.wav", "start_ms": 2000 * n, "end_ms": 2000 * n + 1000} for n in range(5)]
    data = run(manifest(*rows))
    assert [(pitch(wave), len(wave)) for wave in data["load"]] == [(p, 16_000) for p in PITCHES]
    assert "name no part of its file" in data.summary["rejected"][0]["reason"]
    rows[1]["end_ms"] = None
    data = run(manifest(*rows))
    assert (counts(data), len(data["load"][1])) == ({"load": 1}, 6 * 16_000)


@pytest.mark.parametrize(
    "times",
    [
        {"offset": 0, "duration": 0.51},
        {"offset": 31, "duration": 0.5},
        {"start": 0.2, "end": 0.3},
        {"start_time": "2021-03-01 10:00"},
        {"offset": 0, "duration": 500},
    ],
)
def test_a_line_that_means_its_whole_file_keeps_its_key(times):
    write_sound("set/a.wav")
    manifest({"file": "a.wav"} | times)
    assert scanned("set/list.jsonl", type="audio").keys.tolist() == [hash_file("set/a.wav")]


@pytest.mark.slow
def test_parts_of_one_recording_hash_it_once_and_can_be_sent(monkeypatch):
    write_scale("set/a.wav")
    manifest(*({"file": "a.wav", "offset": n, "duration": 1} for n in range(8)))
    settle()
    scan, hashed, real = scanned("set/list.jsonl", type="audio"), [], clip.hash_content
    monkeypatch.setattr(clip, "hash_content", lambda file: hashed.append(1) or real(file))
    for part in scan.read(rows := np.arange(8)):
        with part.sample.open():
            pass
    sent = pickle.dumps(detached(scan.read, rows))
    assert len(hashed) == 1 and len(sent) < Path("set/a.wav").stat().st_size / 100
    assert np.array_equal(sample_keys(pickle.loads(sent)(rows)), scan.keys)


@pytest.mark.parametrize("names", [("onset", "offset"), ("Start (s)", "End (s)")])
def test_other_names_for_a_parts_ends(run, names):
    write_scale("set/a.wav")
    rows = [{"file": "a.wav"} | dict(zip(names, (n, n + 1), strict=True)) for n in (0, 5)]
    assert [(pitch(w), len(w)) for w in run(manifest(*rows))["load"]] == [
        (300, 16_000),
        (700, 16_000),
    ]


def test_parts_of_videos_stop_the_run():
    write_video("set/a.mp4", grey_frames(10))
    with refused("'offset' names parts of videos"):
        tp.plan(manifest({"file": "a.mp4", "offset": 0.5}, type="video"))


@pytest.mark.parametrize(
    ("gains", "left"), [([1, -0.8], 0.9), ([1, -1, 1, -1], 1), ([1, 0], 0.5), ([1, -0.2], 0.4)]
)
def test_channels_never_cancel(gains, left):
    wave = np.outer(tone(seconds=10), gains)
    noise = np.random.default_rng(0).normal(0, 0.003, (150_000, len(gains)))
    soundfile.write(made("set/a.flac"), np.r_[noise, wave], 16_000)
    np.testing.assert_allclose(decoded("set/a.flac")[150_000:], left * wave[:, 0], atol=1e-3)
    scan, is_mended = scanned("set"), left > 0.5
    assert (scan.keys.tolist() != [hash_file("set/a.flac")]) == is_mended
    assert scan.drawn_by.tolist() == [hash_file("set/a.flac")]


@pytest.mark.parametrize(
    ("name", "codec", "delay"),
    [("a.mkv", "flac", 0.5), ("a.mov", "pcm_s16le", 1), ("a.mkv", "flac", -0.5)],
)
def test_sound_keeps_the_frames_clock(name, codec, delay):
    with av.open(name, "w") as file:
        video, sound = file.add_stream("mpeg4", 10), file.add_stream(codec, 16_000, layout="mono")
        video.width, video.height = 48, 32
        for n, pixels in enumerate(grey_frames(20), round(10 * max(-delay, 0))):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = n, Fraction(1, 10)
            file.mux(video.encode(frame))
        values = np.r_[np.zeros(16_000, "f4"), tone(seconds=1)]
        frame = av.AudioFrame.from_ndarray(values[None], "flt", "mono")
        frame.rate, frame.pts = 16_000, round(16_000 * max(delay, 0))
        frame.time_base = Fraction(1, 16_000)
        file.mux([*video.encode(), *sound.encode(frame), *sound.encode()])
    start = np.argmax(np.abs(decoded(name)) > 0.01) / 16_000
    assert start == pytest.approx(1 + delay, abs=0.005)


@pytest.mark.parametrize(("subtype", "stated"), [("FLOAT", 0), ("PCM_U8", 0), ("PCM_24", 3000)])
def test_a_wav_whose_header_is_unfinished(subtype, stated):
    whole = decoded(path := write_sound("set/a.wav", subtype=subtype))
    content = bytearray(path.read_bytes())
    at = content.index(b"data") + 4
    struct.pack_into("<I", content, 4, at - 4 + stated)
    struct.pack_into("<I", content, at, stated)
    path.write_bytes(content)
    assert np.array_equal(decoded(path), whole)
    assert "unfinished header: 1 sound" in scanned("set").notes[0]


@pytest.mark.parametrize(
    "tail", [b"LIST\0\x08\0\0" + bytes(2048), b"ID3" + b"\1" * 2048, bytes(40_000), b"<x/>" * 900]
)
def test_what_follows_a_wavs_samples_is_no_sound(tail):
    (path := write_sound("a.wav")).write_bytes(path.read_bytes() + tail)
    assert len(decoded(path)) == 8000


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [("a.wav", "g722", 16_000), ("a.wv", "wavpack", 16_000), ("a.ac3", "ac3", 48_000)],
)
def test_what_only_ffmpeg_decodes(run, name, codec, rate):
    write_encoded(f"set/{name}", codec, seconds=1, rate=rate)
    data = run(loads("set"))
    assert (pitch(data["load"][0]), "Decoded by FFmpeg" in said(data.summary)) == (440, True)


def test_a_single_channel_keeps_its_very_bits():
    soundfile.write("a.wav", wave := np.array([-0.0, 0.0, 0.5], "f4"), 16_000, "FLOAT")
    assert decoded("a.wav").tobytes() == wave.tobytes()


def test_an_ignored_offset_gives_the_whole_file():
    write_scale("set/a.wav")
    manifest({"file": "a.wav", "offset": 2, "duration": 1})
    scan = scanned("set/list.jsonl", type="audio", columns={"offset": "ignore"})
    assert scan.keys.tolist() == [hash_file("set/a.wav")]
