import librosa
import numpy as np
import pytest
import soundfile
import torch
import transformers

import tensorprep as tp
from tensorprep.tasks.steps.sound.spectrogram import log_mel
from tests.helpers import MINILM, counts, refused
from tests.media import made, tone
from tests.tasks.models.tiny_models import LAYERS, saved

WAV2VEC2, WHISPER = "facebook/wav2vec2-base-960h", "openai/whisper-tiny"


def noise(seconds, rate=16_000):
    draws = np.random.default_rng(round(1000 * seconds))
    return tone(seconds=seconds, rate=rate) + draws.normal(0, 0.05, round(seconds * rate)).astype(
        "f4"
    )


def sounds(*seconds, **steps):
    for at, length in enumerate(seconds):
        soundfile.write(made(f"set/{at}.au"), noise(length), 16_000, "FLOAT")
    return tp.Pipeline(source="set", steps={"load": {}} | steps, split={"train": 1})


@pytest.mark.slow  # librosa compiles for half a minute
@pytest.mark.filterwarnings("ignore:n_fft")
@pytest.mark.parametrize(
    ("seconds", "rate", "window", "hop", "mels"),
    [
        (1, 16_000, 400, 160, 80),
        (30, 22_050, 551, 220, 64),
        (0.004, 8000, 200, 80, 40),
        (1, 1000, 64, 9, 8),
    ],
)
def test_spectrograms_are_librosas(seconds, rate, window, hop, mels):
    wave = noise(seconds, rate)
    power = librosa.feature.melspectrogram(
        y=wave, sr=rate, n_fft=window, hop_length=hop, n_mels=mels
    )
    ours = log_mel(torch.from_numpy(wave), rate, window, hop, mels)
    np.testing.assert_allclose(ours, librosa.power_to_db(power, top_db=None), atol=2e-3)


def test_windows_and_their_spectrograms(run):
    pipeline = sounds(
        0.5, 2.2, windows={"seconds": 1, "overlap": 0.5}, spectrogram={"mels": 20}, pool={}
    )
    data = run(pipeline)
    starts = [noise(2.2)[at : at + 16_000] for at in (0, 8000, 16_000, 19_200)]
    assert np.array_equal(data["windows"][:], [np.pad(noise(0.5), (0, 8000)), *starts])
    assert data["spectrogram"].shape == (5, 20, 101)
    torch.testing.assert_close(data.transform(["set/1.au"], "pool")[0], data["pool"][1])


def test_normalise_goes_by_band_and_not_by_time(run):
    @tp.step(per_row=True)
    def trim(sound):
        return sound[800:]

    level = {"use": "normalise", "input": "load"}
    data = run(sounds(0.5, 0.8, trim=trim, spectrogram={"mels": 20}, normalise={}, level=level))
    assert [row.shape for row in data["spectrogram"]] == [(20, 46), (20, 76)]
    bands, values = torch.cat(data["normalise"][:], 1), torch.cat(data["level"][:])
    torch.testing.assert_close(bands.mean(1), torch.zeros(20), atol=1e-4, rtol=0)
    torch.testing.assert_close(bands.std(1, correction=0), torch.ones(20))
    assert (data.stats("level")["std"].shape, values.std()) == ((1,), pytest.approx(1, abs=1e-3))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({"spectrogram": {"mels": 300}}, "Lower `mels`"),
        ({"spectrogram": {"rate": 8000}}, "does not resample"),
        ({"spectrogram": {}, "windows": {"seconds": 1}}, "takes one channel of floats"),
        ({"windows": {"seconds": 1, "overlap": 1}}, "less than seconds"),
        ({"normalise": {"stats": {"mean": [0, 0], "std": [1, 1]}}}, "statistics for 2"),
        ({"embed": {"model": MINILM}}, "is not a sound model"),
    ],
)
def test_mistakes(steps, message):
    with refused(message):
        tp.plan(sounds(0.1, **steps))


@pytest.mark.slow
@pytest.mark.parametrize("name", [WAV2VEC2, WHISPER])
def test_an_embedding_is_that_of_the_sound_alone(run, name):
    data = run(sounds(0.7, 0.7, 2, 0.01, embed={"model": name, "batch_size": 4}))
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name)
    for row, seconds in ((0, 0.7), (2, 2)):
        inputs = extractor(noise(seconds), sampling_rate=16_000, return_tensors="pt")
        with torch.no_grad():
            states = (model.encoder if name == WHISPER else model)(**inputs).last_hidden_state[0]
        expected = states[: round(50 * seconds)].mean(0)
        torch.testing.assert_close(data["embed"][row], expected, atol=1e-4, rtol=1e-3)
    assert counts(run(sounds(0.7, 0.7, 2, 0.01, 0.3, embed={"model": name}))) == {
        "load": 1,
        "embed": 1,
    }
    with refused("takes sound at 16,000 Hz, not 8,000"):
        tp.plan(sounds(load={"rate": 8000}, embed={"model": name}))
    with refused("takes the sound itself"):
        tp.plan(sounds(spectrogram={}, embed={"model": name}))


@pytest.mark.slow
def test_whisper_hears_all_of_a_long_sound(run):
    data = run(sounds(31, embed={"model": WHISPER}))
    halves = data.transform([(half, 16_000) for half in np.split(noise(31), 2)])
    torch.testing.assert_close(data["embed"][0], halves.mean(0), atol=1e-4, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:At least one mel filter")
def test_a_model_whose_extractor_cuts_early_hears_all_of_a_sound(run):
    config = transformers.ASTConfig(**LAYERS, max_length=100)
    model = saved(transformers.ASTModel(config), transformers.ASTFeatureExtractor(max_length=100))
    data = run(sounds(3, embed={"model": model}))
    assert data._run.steps["embed"].settings["piece_samples"] == 99 * 160 + 400
    thirds = data.transform([(third, 16_000) for third in np.split(noise(3), 3)])
    torch.testing.assert_close(data["embed"][0], thirds.mean(0))


def test_whisper_in_bf16_and_beside_a_seeded_thread(run, monkeypatch):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    whisper = transformers.WhisperModel(transformers.WhisperConfig(**sizes))
    model = saved(whisper, transformers.WhisperFeatureExtractor())
    full, half = (run(sounds(1, embed={"model": model, "precision": p})) for p in ("fp32", "bf16"))
    assert torch.cosine_similarity(full["embed"][:], half["embed"][:]) > 0.999
    assert full._run.steps["embed"].settings.keys() == {"weights", "precision"}

    kind, state = type(whisper.encoder), torch.get_rng_state()
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *given: [torch.rand([]), forward(*given)][1])
    torch.testing.assert_close(full.transform([(noise(1), 16_000)]), full["embed"][:])
    assert torch.equal(torch.get_rng_state(), state)
