"""A run says how it read its source."""

import pytest

import tensorprep as tp
from tests.helpers import PIXELS_ONLY, cli, write_lines, write_tree

LINES = [
    "Read as images. Labels come from the folders' names. Splits come from the folders train, "
    "test; `split: {val_from_train: 0.1}` would add val.",
    "Classes: a, b.",
    "First row: test/a/1.png; uint8[3, 16, 16]; label a; in test.",
    "Passed over: 2 files (.xml, such as train/a/1.xml), 1 file (hidden or special: .DS_Store).",
]


@pytest.mark.slow
def test_plan_run_init_and_the_ui_show_the_reading(run, server):
    write_tree("[train,test]/[a,b]/1.png")
    for name in ("train/a/1.xml", "train/b/1.xml", ".DS_Store"):
        write_lines(f"set/{name}", ["<>"])
    pipeline = tp.Pipeline(source="set", steps=PIXELS_ONLY)
    assert tp.plan(pipeline)["reading"] == LINES
    summary = run(pipeline).summary
    assert (summary["reading"], summary["ignored"]) == (LINES, 3)
    pages = server.of_run("artifacts", summary["flow_run_id"])
    (page,) = (page["data"] for page in pages if page["type"] == "markdown")
    assert all(line in page for line in LINES)
    assert "\n".join(LINES) in cli("show", "set").stdout
    assert "\n".join(LINES).replace("16, 16", "H, W") in cli("init", "set").stdout
