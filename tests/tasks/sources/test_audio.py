import io
import os
import struct
import sys
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
import soundfile
import torch

import tensorprep as tp
from tensorprep.errors import Reject, SourceChangedError
from tensorprep.storage.keys import content_key
from tensorprep.tasks.codecs.media import sound
from tensorprep.tasks.core.samples import Clip
from tests.helpers import command, counts, planned, refused, said, write_lines
from tests.media import grey_frames, tone, write_encoded, write_sound, write_video


def decoded(path, rate=16_000, length=None):
    """From the disk and from memory, as an archive's member is read."""
    with open(path, "rb") as file:
        wave = sound.decode_sound(file, rate, length)
    assert np.array_equal(
        wave, sound.decode_sound(io.BytesIO(Path(path).read_bytes()), rate, length)
    )
    return wave


def pitch(wave, rate=16_000):
    return round(np.abs(np.fft.rfft(np.asarray(wave), rate)).argmax())


def loads(source, **settings):
    return tp.Pipeline(source=source, steps={"load": settings}, name="sounds")


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "margin"),
    [
        ("a.wav", "PCM_16", 16_000, 1e-4),
        ("a.wav", "PCM_U8", 8_000, 2e-2),
        ("a.wav", "PCM_24", 96_000, 1e-3),
        ("a.wav", "PCM_32", 44_100, 1e-3),
        ("a.wav", "DOUBLE", 22_050, 1e-3),
        ("a.wav", "ULAW", 8_000, 2e-2),
        ("a.flac", "PCM_24", 48_000, 1e-3),
        ("a.aiff", "PCM_16", 11_025, 1e-3),
        ("a.ogg", "VORBIS", 44_100, 5e-2),
        ("a.ogg", "OPUS", 48_000, 5e-2),
        ("a.mp3", "MPEG_LAYER_III", 44_100, 5e-2),
    ],
)
def test_any_format_gives_the_same_wave(name, subtype, rate, margin):
    wave = decoded(write_sound(name, rate=rate, seconds=2, subtype=subtype))
    assert (wave.dtype, len(wave)) == (np.float32, 32_000)
    assert np.abs(wave - tone(seconds=2))[800:-800].max() < margin


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.m4a", "aac", {}),
        ("a.m4a", "alac", {}),
        ("a.aac", "aac", {}),
        ("a.mp3", "libmp3lame", {}),
        ("a.mp3", "libmp3lame", {"write_xing": "0"}),
    ],
)
def test_files_of_ffmpeg(name, codec, options):
    wave = decoded(write_encoded(name, codec, seconds=2, **options))
    assert 32_000 <= len(wave) < 33_000
    assert (pitch(wave[:16_000]), wave[4000:28_000].max()) == (440, pytest.approx(0.5, abs=0.06))


def test_channels_are_averaged_whatever_the_suffix():
    soundfile.write("six.mp3", np.outer(tone(), np.arange(6) / 5), 16_000, "FLOAT", format="WAV")
    np.testing.assert_allclose(decoded("six.mp3"), tone() / 2, atol=1e-6)


def test_seconds_cut_or_pad():
    whole = decoded(path := write_sound("a.flac", seconds=9, rate=44_100))
    np.testing.assert_allclose(decoded(path, length=16_000), whole[:16_000], atol=1e-6)
    assert np.array_equal(decoded(path, length=160_000), np.pad(whole, (0, 16_000)))


def test_a_wav_from_a_pipe_states_no_length():
    content = bytearray(write_sound("a.wav").read_bytes())
    for at in (4, 40):
        struct.pack_into("<I", content, at, 0xFFFFFFFF)
    Path("a.wav").write_bytes(content)
    assert len(decoded("a.wav")) == 8000


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg", "a.mp3", "a.aiff", "a.m4a", "b.m4a"])
def test_a_file_that_is_cut_short_is_rejected(name):
    if name.endswith("m4a"):
        write_encoded(name, "aac", seconds=9, **{"movflags": "faststart"} if name[0] == "b" else {})
    else:
        write_sound(name, seconds=9)
    os.truncate(name, os.path.getsize(name) * 3 // 4)
    with pytest.raises(Reject, match=r"cut short|cannot be decoded"):
        decoded(name)


@pytest.mark.parametrize("suffix", ["mp3", "ogg"])
def test_files_that_were_joined_end_to_end(suffix):
    parts = [write_sound(f"{n}.{suffix}", 300 * n, n, 44_100).read_bytes() for n in (1, 2)]
    Path("both").write_bytes(b"".join(parts))
    wave = decoded("both")
    assert (len(wave), pitch(wave[-16_000:])) == (pytest.approx(48_000, rel=0.05), 600)


def test_a_gap_in_time_is_silence():
    with av.open("a.mka", "w") as file:
        stream = file.add_stream("pcm_f32le", 16_000, layout="mono")
        for second in (0, 2):
            frame = av.AudioFrame.from_ndarray(tone(seconds=1)[None], "flt", "mono")
            frame.rate, frame.pts = 16_000, 16_000 * second
            file.mux(stream.encode(frame))
    assert np.array_equal(
        decoded("a.mka"), np.r_[tone(seconds=1), np.zeros(16_000), tone(seconds=1)]
    )


def test_too_long_a_sound_is_refused_by_its_header(monkeypatch):
    monkeypatch.setattr(sound, "MAX_VALUES", 7999)
    monkeypatch.setattr(sound, "mono", None)
    with pytest.raises(Reject, match="set `seconds`"):
        decoded(write_sound("a.wav"))


def test_an_edit_while_it_is_read_is_noticed():
    content = write_sound("a.wav", seconds=9).read_bytes()
    clip = Clip("a.wav", content_key(content), len(content))
    with pytest.raises(SourceChangedError), clip.open() as file:
        sound.decode_sound(file, 16_000, None)
        write_sound("a.wav", 441, 9)
    content = write_sound("a.wav").read_bytes()
    write_sound("a.wav", 441)
    with pytest.raises(SourceChangedError):
        Clip("a.wav", content_key(content), len(content)).open().__enter__()


def test_class_folders(run):
    for n in range(6):
        write_sound(f"calls/{['low', 'high'][n % 2]}/{n}.wav", 200 + 100 * n, 0.5 + n / 10)
    Path("calls/low/empty.wav").touch()
    write_lines("calls/low/list.mp3", ["#EXTM3U", "0.wav"])
    write_sound("calls/low/silent.wav", seconds=0)
    data = run(loads("calls", field="audio"), foreseen=False)
    assert (data.classes, data["load"].shape) == (["high", "low"], (6, -1))
    assert [pitch(wave) for wave in data["load"]] == [300, 500, 700, 200, 400, 600]
    assert {row["id"]: row["reason"] for row in data.summary["rejected"]} == {
        "low/empty.wav": "the file is empty",
        "low/list.mp3": "the file is not audio or video in a supported format",
        "low/silent.wav": "the file holds no sound",
    }
    write_sound("calls/low/0.wav", 250)
    assert counts(run(loads("calls"))) == {"load": 1}
    fixed = run(loads("calls", rate=8000, seconds=1), foreseen=False)
    assert (fixed["load"].shape, pitch(fixed["load"][0], 8000)) == ((6, 8000), 300)

    new = fixed.transform(["calls/high/1.wav", (torch.from_numpy(tone(300, 0.6)), 16_000.0)])
    torch.testing.assert_close(new, fixed["load"][[0, 0]], atol=1e-3, rtol=0)
    with refused("needs its rate"):
        fixed.transform([tone()])
    with refused("Give a sound as"):
        fixed.transform([(16_000, tone())])
    with refused("`size` of the step 'load' is for images"):
        tp.plan(loads("calls", size=8))


def test_a_table_beside_recordings_gives_way_and_is_named():
    for n in range(3):
        write_sound(f"set/{n}.wav")
    write_lines("set/features.csv", ["file,tempo", "0.wav,1", "1.wav,2", "2.wav,3"])
    assert "Read as audio" in said(summary := planned("set"))
    assert "`type: table`" in said(summary)
    assert "Read as a table" in said(tp.plan(loads("set"), type="table"))
    with refused("`rate` of the step 'load' is for audio"):
        tp.plan(loads("set", rate=8000), type="table")


def test_a_table_with_transcripts(run):
    for n in range(4):
        write_sound(f"voice/clips/{n}.flac", 200 + 100 * n)
    lines = [f"{n}.flac\tsay {n}\t{'ab'[n % 2]}" for n in range(5)]
    write_lines("voice/list.tsv", ["path\tsentence\twho", *lines])
    source = {"path": "voice", "fields": {"audio": "path", "text": "sentence"}, "group": "who"}
    steps = {"audio": {"use": "load"}, "text": {"use": "load"}}
    data = run(tp.Pipeline(source=source, steps=steps))
    assert [pitch(wave) for wave in data["audio"]] == [200, 300, 400, 500]
    assert [row["id"] for row in data.summary["rejected"]] == ["4.flac"]
    (sounds, _), texts = next(iter(data.loader(None, "audio", target="text", pad=0)))
    assert (sounds.shape, texts) == ((4, 8000), [f"say {n}" for n in range(4)])

    write_lines("voice/list.tsv", ["path\tsentence\twho", *lines[1:4], "0.flac\tsay nought\ta"])
    assert counts(run(tp.Pipeline(source=source, steps=steps))) == {"text": 1}
    labelled = run(loads("voice/list.tsv"), type="audio", label="who")
    assert (labelled.labels.tolist(), counts(labelled)) == ([1, 0, 1, 0], {})


def test_audio_in_parquet_and_in_memory(run):
    files = [write_sound(f"set/{n}.wav", 200 + 100 * n).read_bytes() for n in range(3)]
    plain = run(loads("set"))
    rows = [{"audio": {"bytes": own, "path": "x.wav"}, "text": "hello"} for own in files]
    pd.DataFrame(rows).to_parquet("speech.parquet")
    in_memory = {"data": rows, "fields": {"audio": {"as": "audio"}}}
    for source in ({"path": "speech.parquet", "fields": ["audio"]}, in_memory, "speech.parquet"):
        data = run(loads(source))
        assert (counts(data), torch.equal(data["load"][:], plain["load"][:])) == ({}, True)
    assert "To read text too, name the columns in `fields:`" in said(data.summary)
    rows = [{"audio": {"array": tone(300, rate=8000), "sampling_rate": 8000}}]
    assert pitch(run(loads(in_memory | {"data": rows}))["load"][0]) == 300


def test_a_videos_sound(run):
    write_video("clips/1.mp4", grey_frames(10), hertz=300)
    write_video("clips/2.mp4", grey_frames(10, 1), hertz=500)
    write_video("clips/mute.mp4", grey_frames(10, 2))
    fields = {"video": "*.mp4", "sound": {"files": "*.mp4", "as": "audio"}}
    steps = {"video": {"use": "load"}, "sound": {"use": "load", "seconds": 1}}
    data = run(tp.Pipeline(source={"path": "clips", "fields": fields}, steps=steps), foreseen=False)
    assert [pitch(wave) for wave in data["sound"]] == [300, 500]
    assert data.summary["rejected"] == [
        {"id": "mute.mp4", "reason": "in its sound, the file holds no sound"}
    ]


@pytest.mark.parametrize(("library", "extra"), [("soundfile", "audio"), ("av", "video")])
def test_a_missing_codec_is_named(monkeypatch, library, extra):
    write_sound("set/a.wav") if extra == "audio" else write_video("set/a.mp4", grey_frames(2))
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(tp.TensorprepError, match=f"the '{extra}' extra.*pip install {library}"):
        tp.run(loads("set"), quiet=True)


def test_init():
    write_sound("set/a.wav")
    assert "wav2vec2" in Path(command("init", "set")["path"]).read_text()
