"""Decoding audio and video, against the bare libraries on as many threads; and its memory."""

import json
import os
import shutil
import statistics
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import av
import numpy as np
import soundfile
import soxr

import tensorprep as tp
from benchmarks.harness import TENSORPREP, interleaved, measure, print_table, server
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.spec.job import Job
from tensorprep.flows.spec.options import Options
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.worker.producer import Producer

RATE, CD_RATE, SIDE = 16_000, 44_100, 224
AUDIO: dict[str, Any] = {"load": {}}
VIDEO: dict[str, Any] = {"load": {}, "frames": {"size": SIDE}}
DENSE: dict[str, Any] = {"load": {}, "frames": {"size": SIDE, "per_second": 20}}  # fills artifacts
CODECS = {"wav": "pcm_s16le", "flac": "flac", "ogg": "libopus", "mp3": "libmp3lame", "m4a": "aac"}


def main(options: Namespace) -> None:
    utterances = sorted(options.media.glob("audio/an4/**/*.wav"))
    speech = soxr.resample(
        np.concatenate([soundfile.read(p, dtype="float32")[0] for p in utterances]), RATE, CD_RATE
    )
    clips = sorted(options.media.glob("video/**/*.mp4"))
    sets = {"3,000 spoken digits, WAV": (options.media / "audio/digits/recordings", AUDIO)}
    for suffix in CODECS:
        _write_sounds(Path(suffix), suffix, speech, 40, 20)
        sets[f"40 x 20 s of stereo, {suffix}"] = Path(suffix), AUDIO
    _write_videos(Path("clips"), clips, 24, 1)
    sets["24 clips of 720p H.264"] = Path("clips"), VIDEO
    with server():
        rows = [[name, *_speeds(*own, options.rounds)] for name, own in sets.items()]
        print_table("Decoding, s", ["files", "bare", "ours", "share", "stored too", "share"], rows)
        rows = []
        for files, times in ((3, 1), (3, 10), (30, 1)):
            _write_sounds(
                sounds := Path(f"s{files}-{times}"), "wav", speech, 10 * files, 60 * times
            )
            _write_videos(videos := Path(f"v{files}-{times}"), clips, files, 3 * times)
            rows.append([f"{files // 3}x", f"{times}x", _peak(sounds, AUDIO), _peak(videos, DENSE)])
            shutil.rmtree(sounds)
        print_table("Peak MB of a first run", ["rows", "length", "audio", "video"], rows)


def _write_sounds(folder: Path, suffix: str, speech: Any, files: int, seconds: int) -> None:
    folder.mkdir()
    for number in range(files):
        left = np.resize(np.roll(speech, -number * CD_RATE), seconds * CD_RATE)
        frame = av.AudioFrame.from_ndarray(np.stack([left, np.roll(left, 99)]), "fltp", "stereo")
        frame.rate = CD_RATE
        with av.open(folder / f"{number}.{suffix}", "w") as file:
            stream: Any = file.add_stream(CODECS[suffix], 48_000 if suffix == "ogg" else CD_RATE)
            file.mux([*stream.encode(frame), *stream.encode()])


def _write_videos(folder: Path, clips: list[Path], files: int, repeats: int) -> None:
    """Each plays one clip that often, and differs from the others by its title."""
    folder.mkdir()
    for number, clip in zip(range(files), cycle(clips)):
        with av.open(folder / f"{number}.mp4", "w") as file, av.open(clip) as source:
            file.metadata["title"], own = str(number), source.streams.video[0]
            stream = file.add_stream_from_template(own)
            for repeat in range(repeats):
                source.seek(0)
                for packet in (packet for packet in source.demux(own) if packet.size):
                    shift = repeat * (own.duration or 0)
                    packet.pts, packet.dts = (packet.pts or 0) + shift, (packet.dts or 0) + shift
                    packet.stream = stream
                    file.mux(packet)


def _speeds(folder: Path, steps: dict[str, Any], rounds: int) -> list[Any]:
    """Decoding includes hashing each file. The steps' time also has storing, but no start-up."""
    paths, pipeline = (
        sorted(folder.iterdir()),
        tp.Pipeline(source=folder, steps=steps, name="media"),
    )
    step_seconds = []

    def stored() -> None:
        shutil.rmtree(".tensorprep", ignore_errors=True)
        summary = tp.run(pipeline, quiet=True).summary
        step_seconds.append(sum(step["seconds"] for step in summary["steps"].values()))

    def decoded() -> None:
        for task in tasks:
            deque(Producer(task, Result()).batches(), 0)

    stored()
    run = RunState(Job.of(pipeline, Options(device="cpu", workers=os.cpu_count())))
    tasks = [run.task("compute", step.everything) for step in run.plan().steps.values()]

    def on_threads(decode: Callable[[Path], object], threads: int | None) -> None:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(decode, paths))

    bare = _bare_video if steps is VIDEO else _bare_sound
    work = {str(threads): partial(on_threads, bare, threads) for threads in (1, os.cpu_count())}
    seconds = interleaved({"stored": stored, "decoded": decoded, **work}, rounds)
    best = min(seconds[name] for name in work)
    ours = seconds["decoded"], statistics.median(step_seconds[2:])
    return [best, *(part for own in ours for part in (own, f"{best / own:.0%}"))]


def _bare_sound(path: Path) -> int:
    if path.suffix == ".m4a":
        with av.open(path) as file:
            planes = np.concatenate([frame.to_ndarray() for frame in file.decode(audio=0)], axis=1)
        wave, rate = planes.T, CD_RATE
    else:
        wave, rate = soundfile.read(path, dtype="float32", always_2d=True)
    mono = (wave[:, 0] + wave[:, 1]) / 2 if wave.shape[1] > 1 else wave[:, 0]
    return len(soxr.resample(mono, rate, RATE))


def _bare_video(path: Path) -> int:
    def pictures() -> Iterator[Any]:
        with av.open(path) as file:
            file.streams.video[0].thread_type, due = "AUTO", 0
            for frame in file.decode(video=0):
                if frame.time >= due:
                    yield frame.to_ndarray(width=SIDE, height=SIDE, format="rgb24")
                    due += 1

    return sum(1 for _ in pictures())


def _peak(folder: Path, steps: dict[str, Any]) -> float:
    Path("own.yaml").write_text(json.dumps({"source": folder.name, "steps": steps}))
    shutil.rmtree(".tensorprep", ignore_errors=True)
    return measure(*TENSORPREP, "run", "own.yaml").megabytes
