from pathlib import Path

import pytest

import tensorprep as tp
from tests.helpers import refused, write_photos

STEPS = "source: photos\nsteps:\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sorce: photos", "unknown key 'sorce'. Did you mean 'source'"),
        (STEPS + "  load: {sise: 3}", "steps.load: unknown key 'sise'. Did you mean 'size'"),
        (STEPS + "  load: {size: 0}", "steps.load.size: should be greater than 0, but is 0"),
        (STEPS + "  load:\n  normalize:", "Did you mean 'normalise'"),
        (STEPS + "  load:\n  normalise: {stats: imagenet}", "must be model, fit, row or"),
        (STEPS + "  load:\n  normalise: {stats: {mean: 0, std: 0}}", "greater than 0"),
        (STEPS + "  load:\n  normalise: {stats: model}", "no model below it"),
        (STEPS + "  load:\n  embed: {input: lod}", "Did you mean 'load'"),
        (STEPS + "  embed:", "Put `load: {}` above it"),
        (STEPS + "  load:\n  load:", "line 4: the key 'load' appears twice"),
        (STEPS + "\tload:", "line 3: .* Indent with spaces"),
        (STEPS + "  ../x: {use: load}", "cannot name a step"),
        (STEPS + "  load:\nloaders: {column: lod}", "Did you mean 'load'"),
        ("source: photos\nsplit: {train: 0.8, val: 0.3}", "must add up to 1"),
        ("source: !!python/object/apply:os.getcwd []", "line 1"),
        ("name: x", "source: this setting is required"),
        ("", "must hold keys"),
        pytest.param("[" * 100_000, "nested over 20 deep", id="deep"),
        pytest.param(BOMB, "over 50,000 values", id="aliases"),
        pytest.param("a: &a [*a]", "over 50,000 values", id="endless"),
        pytest.param("#" * 300_000, "larger than 256 KiB", id="large"),
    ],
)
def test_mistakes_are_named(photos, text, message):
    Path("p.yaml").write_text(text)
    with refused(message):
        tp.plan("p.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_words_stay_words(encoding):
    text = (
        "name: 2024-01-31\r\nsource: {path: é, classes: [no, 007, 1, on]}\r\nmax_rejected: 1e-2\r\n"
    )
    Path("p.yaml").write_text(text, encoding)
    write_photos(Path("é"), 8, classes=("no", "007", "1", "on"))
    Path("é/no/empty.png").touch()
    plan = tp.plan("p.yaml")
    assert (plan["name"], list(plan["classes"])) == ("2024-01-31", ["no", "007", "1", "on"])
    assert "raise `max_rejected`" in plan["warnings"][-1]


def test_paths_start_at_the_file_and_stores_have_an_order(photos, tmp_path, monkeypatch):
    (tmp_path / "config").mkdir()
    file = tmp_path / "config/pets.yml"
    file.write_text("source: ../photos\nsteps: {load: {}}")
    assert (tp.plan(file)["name"], tp.plan(file)["store"]) == (
        "pets",
        str(tmp_path / ".tensorprep"),
    )
    monkeypatch.setenv("TENSORPREP_STORE", "from-env")
    assert tp.plan(file)["store"] == str(tmp_path / "from-env")
    file.write_text(file.read_text() + "\nstore: own")
    assert tp.plan(file)["store"] == str(tmp_path / "config/own")
    assert tp.plan(file, store="given")["store"] == str(tmp_path / "given")
