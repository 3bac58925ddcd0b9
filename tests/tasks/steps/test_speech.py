"""A speech model's own features and prompt, with its processor as the oracle."""

import pytest
import soundfile
import torch

import tensorprep as tp
from tests.helpers import GPT2, RESNET18, counts, refused, write_lines
from tests.media import write_sound

WHISPER = "openai/whisper-tiny"
TEXTS = ["Guten Tag.", "Wie spät ist es denn jetzt?", "Ja"]


@pytest.fixture
def speech():
    for number in range(3):
        write_sound(f"{number}.wav", 200 + 100 * number, 0.3 + number / 4)
    return write_lines("speech.csv", ["audio,text", *(f"{n}.wav,{t}" for n, t in enumerate(TEXTS))])


def pipeline(model=WHISPER, load=None, **prompt):
    steps = {"audio": {"use": "load", **(load or {})}, "spectrogram": {"model": model}}
    steps |= {"text": {"use": "load"}, "tokenise": {"model": WHISPER} | prompt}
    return tp.Pipeline(
        source={"path": "speech.csv", "fields": ["audio", "text"]},
        steps=steps,
        split={"train": 1},
        loaders={"column": "spectrogram", "target": "tokenise"},
        max_rejected=0.5,
    )


@pytest.mark.slow
def test_whisper_gets_what_its_processor_gives(run, speech):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    theirs = WhisperProcessor.from_pretrained(WHISPER, language="de", task="translate")
    data = run(pipeline(language="German", task="translate"))
    sounds = [soundfile.read(f"{number}.wav", dtype="float32")[0] for number in range(3)]
    features = theirs(sounds, sampling_rate=16000, return_tensors="pt").input_features
    torch.testing.assert_close(data["spectrogram"][:], features)
    tokens = theirs.tokenizer(TEXTS).input_ids
    assert [row.tolist() for row in data["tokenise"]] == tokens
    torch.testing.assert_close(data.transform({"audio": ["1.wav"]}, "spectrogram")[0], features[1])

    given = data.for_trainer()
    batch = given["data_collator"]([*given["train_dataset"]])
    assert [row[row != -100].tolist() for row in batch["labels"]] == [row[1:] for row in tokens]
    assert WhisperForConditionalGeneration.from_pretrained(WHISPER)(**batch).loss.isfinite()
    assert counts(run(pipeline(language="de", task="translate"))) == {}
    spoken = run(pipeline(language="de"))
    assert counts(spoken) == {"tokenise": 3}
    assert theirs.decode(spoken["tokenise"][2][:3]) == "<|startoftranscript|><|de|><|transcribe|>"

    write_sound("2.wav", seconds=31)
    write_lines(
        speech, ["audio,text", "0.wav,Ja", "0.wav,Nein", "1.wav," + "so " * 450, "2.wav,Ja"]
    )
    reasons = str(run(pipeline(language="de"), foreseen=False).summary["rejected"])
    assert "lasts 31.0 seconds, and the model hears 30" in reasons
    assert "tokens, too many for Whisper" in reasons


@pytest.mark.slow
def test_a_model_of_waveforms_gets_those(run, speech):
    given = run(pipeline("facebook/wav2vec2-base-960h")).for_trainer()
    batch = given["data_collator"]([*given["train_dataset"]])
    assert batch["attention_mask"].sum(1).tolist() == [4800, 8800, 12800]
    torch.testing.assert_close(batch["input_values"][2].std(), torch.tensor(1.0), atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"load": {"rate": 8000}}, "Set `rate: 16000` on the load"),
        ({"model": RESNET18}, "has no features of sound"),
        ({"language": "germann"}, "Did you mean 'german'"),
        ({"task": "translate"}, "needs the `language`"),
    ],
)
def test_what_does_not_fit_the_model_is_refused(speech, settings, message):
    with refused(message):
        tp.plan(pipeline(**settings))


@pytest.mark.slow
def test_only_whisper_takes_a_language():
    steps = {"load": {}, "tokenise": {"model": GPT2, "language": "en"}}
    with refused("for a multilingual Whisper"):
        tp.plan(tp.Pipeline(source=TEXTS, steps=steps))
