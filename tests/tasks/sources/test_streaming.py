"""A table gives the same rows in blocks of any size, and need not fit in memory."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tensorprep as tp
from benchmarks.harness import measure
from tests.helpers import (
    COMMAND,
    assert_same,
    computed,
    files_read,
    page_rows,
    refused,
    settle,
)

LINES = [f"{n},{n * 37 % 101}.5,café {n % 7},{'ab'[n % 2]}" for n in range(300)]
HEADER = "id,size,kind,label"


def joined(lines=LINES, end="\n"):
    return end.join([HEADER, *lines, ""])


def with_lines(**lines):
    return joined([lines.get(f"at{n}", line) for n, line in enumerate(LINES)])


FILES = {
    "plain": joined().encode(),
    "windows": joined(end="\r\n").encode("utf-16"),
    "old mac": joined(end="\r").encode(),
    "title and hint": ("sep=;\n" + "A title\n" * 20 + joined().replace(",", ";")).encode(),
    "late accents": joined([line.replace("é", "e") for line in LINES[:-9]] + LINES[-9:]).encode(
        "cp1252"
    ),
    "ragged": with_lines(at200="1,2", at201="", at250=HEADER).encode(),
    "late quotes": with_lines(at280='280,1,"a, b",a').encode(),
    "lines in cells": joined(
        f'{n},{n % 9},"one\n,""two"" ,\n{n % 3}" ,a' for n in range(300)
    ).encode(),
    "inches": with_lines(at5='5,1,5" disk,a', at200='200,1,"x\ny" ,a').encode(),
    "joined files": joined(f"\ufeff{line}" for line in LINES).encode(),
    "wide separator": joined().replace(",", "::").encode(),
}


def table(name="table.csv"):
    return tp.Pipeline(source=name, steps={"load": {}})


@pytest.mark.parametrize("case", FILES)
def test_a_csv_in_small_blocks(run, case):
    Path("table.csv").write_bytes(FILES[case])
    whole = run(table(), store="whole")
    Path("whole/index.sqlite").unlink()
    with page_rows(1):
        streamed = tp.plan(table(), store="whole")
    assert len(whole) >= 297
    for part in ("version", "rejected", "reading", "notes", "warnings"):
        assert streamed[part] == whole.summary[part]


@pytest.mark.parametrize("encoding", ["utf-16", "UTF32"])
def test_a_given_encoding_needs_no_mark(encoding):
    Path("table.csv").write_bytes(joined().encode(encoding)[len("".encode(encoding)) :])
    assert tp.plan(table({"path": "table.csv", "encoding": encoding}))["rows"] == 300


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("9,1x,a,b", "table.csv, line 252 has '1x'"),
        ("9,\0,a,b", "NUL character in line 252"),
        ('9,1,"a"b,c\n8,1', "table.csv, line 252: a quotation mark"),
    ],
)
def test_errors_name_their_line(line, message):
    Path("table.csv").write_text(with_lines(at250=line))
    with page_rows(1), refused(message):
        tp.plan(table())


def write_part(number, rows=200, width=3):
    values = np.random.default_rng(number).random((rows, width + 1))
    vectors = pa.FixedSizeListArray.from_arrays(values[:, 1:].ravel(), width)
    words = pa.array([f"w{n % 3}" for n in range(rows)]).dictionary_encode()
    Path("parts").mkdir(exist_ok=True)
    content = pa.table({"size": values[:, 0], "vector": vectors, "label": words})
    pq.write_table(content, f"parts/{number}.parquet", row_group_size=rows // 4)


@pytest.mark.slow
def test_only_the_changed_files_of_a_folder_are_read(run):
    for number in range(4):
        write_part(number)
    settle()
    with page_rows(8):
        run(table("parts"))
        write_part(4)
        Path("parts/0.parquet").unlink()
        write_part(2, rows=100)
        with files_read() as read:
            data = run(table("parts"))
    assert {Path(path).name for path in read if ".parquet" in path} == {"2.parquet", "4.parquet"}
    assert computed(data) == [200]
    assert_same(data, run(table("parts"), store="afresh"))


@pytest.mark.slow
def test_json_lines_are_never_held_whole():
    def peak(rows):
        lines = (json.dumps({"text": f"{n} {'word ' * 400}", "label": n % 2}) for n in range(rows))
        Path("t.jsonl").write_text("\n".join(lines))
        tracemalloc.start()
        with page_rows(128):
            assert tp.plan(table({"path": "t.jsonl", "text": "text"}))["rows"] == rows
        size, arrow = tracemalloc.get_traced_memory()[1], pa.total_allocated_bytes()
        tracemalloc.stop()
        return size + arrow

    peak(10)  # imports
    assert peak(8000) - peak(2000) < 6000 * 2000 / 5


@pytest.mark.slow
@pytest.mark.parametrize("source", ["table.csv", "parts"])
def test_a_table_takes_far_less_memory_than_its_size(source):
    if source == "parts":
        for number in range(10):
            write_part(number, rows=50_000, width=200)
    else:
        lines = "".join(f"{n}{f',{n % 97 / 7:.14f}' * 100}\n" for n in range(10_000))
        with open(source, "w") as file:
            file.writelines([",".join(f"x{n}" for n in range(101)) + "\n", *[lines] * 50])
    size = sum(path.stat().st_size for path in Path().rglob("*.*"))
    cost = measure(*COMMAND, "plan", source, "--json")
    assert json.loads(cost.output)["rows"] == 500_000
    assert cost.megabytes < size / 2e6
