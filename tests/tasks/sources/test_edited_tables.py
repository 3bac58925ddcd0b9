"""Only the edited blocks of a large CSV are parsed, and it gives what a whole reading gives."""

import random
from pathlib import Path

import numpy as np
import pytest

import tensorprep as tp
from tensorprep.errors import SourceChangedError, UsageError
from tensorprep.storage.index.database import Index
from tensorprep.tasks.codecs.tables.plain_lines import PlainLines
from tensorprep.tasks.sources.registry import AnySourceSpec
from tensorprep.tasks.sources.scanning import scan_source
from tensorprep.tasks.sources.tables import parts
from tests.helpers import assert_same, computed, page_rows

HEADER = "weight,height,rooms,colour,label"
PAGE_ROWS = 32  # gives blocks of about 1,000 bytes


def lines_of(count=600, seed=0):
    draw = random.Random(seed)
    return [
        f"{draw.gauss(0, 9):.4f},{draw.random():.2f},{draw.randrange(9)},"
        f"{draw.choice(['red', 'green', 'blue'])},{draw.choice('ab')}"
        for _ in range(count)
    ]


LINES = lines_of()
TEXT = "\n".join([HEADER, *LINES, ""])


def with_line(line, at=400):
    return TEXT.replace(f"{LINES[at]}\n", f"{line}\n{LINES[at]}\n")


def scan(text, **settings):
    Path("t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    spec = AnySourceSpec.model_validate({"path": Path("t.csv").resolve(), **settings})
    return scan_source(spec, Index(Path("index.sqlite")), Path())


def outcome(text, **settings):
    try:
        found = scan(text, **settings)
    except UsageError as error:
        return str(error)
    facts = vars(found) | {"ids": [*found.ids], "read": found.read(np.arange(len(found.ids)))}
    return {name: v.tobytes() if isinstance(v, np.ndarray) else v for name, v in facts.items()}


@pytest.fixture
def parsed(monkeypatch):
    """The size of each block that is parsed, and "whole" for a file that is read whole."""
    sizes, table, read = [], PlainLines.table, parts.read_table
    monkeypatch.setattr(PlainLines, "table", lambda s, b: sizes.append(len(b)) or table(s, b))
    monkeypatch.setattr(parts, "read_table", lambda *given: sizes.append("whole") or read(*given))
    return sizes


def assert_read_as_whole(*texts, **settings):
    with page_rows(PAGE_ROWS):
        found = [outcome(text, **settings) for text in texts][-1]
    Path("index.sqlite").rename("kept.sqlite")
    assert found == outcome(texts[-1], **settings)
    Path("kept.sqlite").rename("index.sqlite")


SMALL_EDITS = {
    "appended": TEXT + "1.5,0.5,3,red,a\n",
    "no last newline": TEXT + "1.5,0.5,3,red,a",
    "inserted": with_line("1.5,0.5,3,red,a"),
    "same size": TEXT.replace(LINES[300], LINES[300][:-1] + "c"),
    "deleted": TEXT.replace("\n".join(LINES[250:270]) + "\n", ""),
    "category": with_line('1.5,0.5,3,"café, dark",a'),
    "missing": with_line("NA, ,?,,a"),
    "padded": with_line(" 1.5 ,-0.0,3, red ,a"),
    "exponent": with_line("+1.5E3,.5,3,red,a"),
    "infinite": with_line("-inf,nan,3,red,a"),
    "ragged": with_line("1.5,0.5"),
    "blank": with_line("\n,,,,"),
    "header again": with_line(HEADER),
    "no label": with_line("1.5,0.5,3,red,"),
}
OTHER_EDITS = {
    "word": with_line("heavy,0.5,3,red,a"),
    "code": with_line("007,0.5,3,red,a"),
    "code among counts": with_line("1.5,0.5,03,red,a"),
    "decimal comma": with_line('"1,5",0.5,3,red,a'),
    "thousands": with_line('1.5,0.5,"1,234",red,a'),
    "currency": with_line("$1.5,50%,3,red,a"),
    "overflow": with_line("1e999,+nan,3,red,a"),
    "lines in a cell": with_line('1.5,0.5,3,"' + "dark\n" * 500 + 'red",a'),
    "open quote": with_line('1.5,0.5,3,"red,a'),
    "renamed": TEXT.replace("weight", "mass"),
    "swapped titles": TEXT.replace("weight,height", "height,weight"),
    "label moved": TEXT.replace("weight", "label", 1).replace("colour,label", "colour,kind"),
    "no header": TEXT.removeprefix(f"{HEADER}\n"),
    "a mark and no header": "".join(f"{line[-1]},{line}\n" for line in LINES).encode("utf-8-sig"),
    "title": f"Houses\n\n{TEXT}",
    "hint": f"sep=,\n{TEXT}",
    "unnamed": TEXT.replace("weight", ""),
    "dates": TEXT.replace("weight", "date"),
    "flag": TEXT.replace("weight", "is_train"),
    "counter": "\n".join([f"n,{HEADER}", *(f"{n},{line}" for n, line in enumerate(LINES))]),
    "total": TEXT + f"{sum(float(line.split(',')[0]) for line in LINES)},,,Total,\n",
    "empty last cell": TEXT + ",0.5,3,red,a\n",
    "semicolons": TEXT.replace(",", ";"),
    "european": TEXT.replace(",", ";").replace(".", ","),
    "windows": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": TEXT.replace("\n", "\r"),
    "lone return": with_line("1.5,0.5,3,red,a\r2.5,0.5,3,red,b"),
    "joined files": with_line(f"\ufeff{HEADER}"),
    "nul": with_line("1.5,0.5,3,\0,a"),
    "dos": TEXT + "\x1a",
    "cp1252": with_line("1.5,0.5,3,café,a").encode("cp1252"),
    "utf-16": TEXT.encode("utf-16"),
}


@pytest.mark.parametrize("edit", SMALL_EDITS | OTHER_EDITS)
def test_an_edit_gives_what_a_whole_reading_gives(edit):
    assert_read_as_whole(TEXT, (SMALL_EDITS | OTHER_EDITS)[edit])


@pytest.mark.parametrize("edit", SMALL_EDITS)
def test_only_edited_blocks_are_parsed(edit, parsed):
    with page_rows(PAGE_ROWS):
        scan(TEXT)
        sample, *blocks = parsed
        assert sum(blocks) < 1.2 * len(TEXT)
        parsed.clear()
        scan(SMALL_EDITS[edit])
    assert sum(parsed) - sample < len(TEXT) / 3


@pytest.mark.parametrize(
    "settings",
    [
        {"label": "weight"},
        {"label": "none", "group": "height"},
        {"columns": {"height": "category", "rooms": "ignore"}},
        {"missing": ["0.5"]},
        {"decimal": ","},
        {"quoted": False},
        {"encoding": "cp1252"},
        {"header": 3},
        {"root": "."},
    ],
)
def test_changed_settings(settings):
    with page_rows(PAGE_ROWS):
        scan(text := SMALL_EDITS["category"])
    assert_read_as_whole(text, **settings)


@pytest.mark.parametrize(("word", "kind"), [("red", "category"), ("NA", "number")])
def test_a_long_column_without_digits(word, kind):
    found = scan("size,colour\n" + "".join(f"{n}.5,{word}\n" for n in range(1200)))
    assert found.schema["columns"] == [["size", "number"], ["colour", kind]]


def test_a_last_line_is_continued():
    assert_read_as_whole(TEXT + "1.5,0.5,3,red,a", TEXT + "1.5,0.5,3,red,ab\n2.5,0.5,3,red,a")


def test_a_new_spelling_changes_old_rows():
    text = TEXT.replace("red", "TRUE").replace("green", "FALSE")
    assert_read_as_whole(text, text + "1.5,0.5,3,True,a\n")


@pytest.mark.slow
def test_random_edits():
    draw, lines = random.Random(1), [*LINES]
    odd = ["", "NA", "x", "07", "1e3", '"1.5"', "1.234", " 2 ", "total", '"a\nb"', "1,5", "é"]
    for turn in range(60):
        at, edited = draw.randrange(len(lines)), [*lines]
        lines[at : at + draw.choice([0, 1, 30])] = lines_of(draw.choice([0, 1, 30]), turn + 1)
        cells = edited[at].split(",")
        cells[draw.randrange(len(cells))] = draw.choice(odd)
        edited[draw.choice([0, at, -1])] = ",".join(cells)
        assert_read_as_whole("\n".join([HEADER, *edited]))


def test_a_block_that_is_edited_before_it_is_loaded():
    with page_rows(PAGE_ROWS):
        scan(TEXT)
        found = scan(SMALL_EDITS["appended"])
        Path("t.csv").write_text(SMALL_EDITS["same size"])
        with pytest.raises(SourceChangedError):
            found.read(np.array([300]))


@pytest.mark.slow
def test_a_run_after_an_edit(run):
    pipeline = tp.Pipeline(source="t.csv", steps={"load": {}})
    with page_rows(PAGE_ROWS):
        Path("t.csv").write_text(TEXT)
        run(pipeline)
        Path("t.csv").write_text(SMALL_EDITS["inserted"])
        data = run(pipeline)
    assert computed(data) == [1]
    assert_same(data, run(pipeline, store="afresh"))
