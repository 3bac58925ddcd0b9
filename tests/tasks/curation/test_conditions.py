"""`where` on a source, and `data.where` on a version."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorprep as tp
from tests.helpers import counts, loaded, planned, refused, said, write_lines, write_tree
from tests.sources import jsonl, put

_draw = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "text": [f"row {n}" for n in range(60)],
        "size": _draw.choice([None, -1, 0, 2, 10], 60),
        "score": _draw.choice([None, 0.1, 0.5, 2.25], 60),
        "country": _draw.choice([None, "FR", "NA", "it's"], 60),
        "taken": pd.to_datetime(_draw.choice([None, "2024-01-31", "2024-02-13"], 60)),
        "seen": _draw.choice([None, True, False], 60),
    }
).convert_dtypes()
VALUES = {
    "size": [0, 2, 9],
    "score": [0.1, 1],
    "country": ["FR", "NA", "it's"],
    "taken": ["2024-02-01", "2024-02-13"],
    "seen": [True],
}
OPERATORS = {"=": "eq", "<>": "ne", "<": "lt", ">=": "ge"}


@st.composite
def comparisons(draw):
    """A condition in SQL, and pandas' answer, in which an empty cell gives NA."""
    name, sign = draw(st.sampled_from([*VALUES])), draw(st.sampled_from([*OPERATORS, "null"]))
    if sign == "null":
        return f"{name} IS NULL", FRAME[name].isna().astype("boolean")
    value = draw(st.sampled_from(VALUES[name]))
    literal = "'{}'".format(value.replace("'", "''")) if isinstance(value, str) else value
    answer = getattr(FRAME[name], OPERATORS[sign])(value).astype("boolean")
    return f"{name.upper()} {sign} {literal}", answer.mask(FRAME[name].isna())


CONDITIONS = st.recursive(
    comparisons(),
    lambda parts: (
        parts.map(lambda a: (f"NOT ({a[0]})", ~a[1]))
        | st.builds(lambda a, b: (f"({a[0]}) AND ({b[0]})", a[1] & b[1]), parts, parts)
        | st.builds(lambda a, b: (f"({a[0]}) or ({b[0]})", a[1] | b[1]), parts, parts)
    ),
    max_leaves=4,
)
SAVED = {
    "t.csv": lambda: FRAME.to_csv("t.csv", index=False),
    "de.csv": lambda: FRAME.to_csv(
        "de.csv", index=False, sep=";", decimal=",", date_format="%d.%m.%Y"
    ),
    "t.parquet": lambda: FRAME.to_parquet("t.parquet"),
}


@pytest.mark.parametrize("file", SAVED)
def test_conditions_equal_those_of_pandas(file):
    SAVED[file]()
    whole = loaded(source := {"path": file, "text": "text"})

    @settings(max_examples=15, derandomize=True, database=None, deadline=None)
    @given(CONDITIONS)
    def check(condition):
        sql, answer = condition
        expected = [str(row) for row in FRAME.index[answer.fillna(False)]]
        assert (chosen := whole.where(sql)).ids == expected
        if expected:
            assert loaded(source | {"where": sql}).meta == chosen.meta
        else:
            with refused("No row meets"):
                planned(source | {"where": sql})

    check()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    steps = {"load": {}, "letters": lambda texts: torch.tensor([[len(t)] for t in texts])}
    steps["twice"] = {"use": lambda counts: torch.cat([counts] * 2, 1).float(), "input": "letters"}
    steps["normalise"] = {}
    steps["words"] = {"use": tp.step(expand=True)(lambda text: text.split()), "input": "load"}
    source = {"data": FRAME, "text": "text", "group": "country"}
    pipeline = tp.Pipeline(
        source=source, steps=steps, split={"train": 1}, loaders={"column": "twice"}
    )
    return tp.run(pipeline, store=tmp_path_factory.mktemp("store"), quiet=True)


def test_the_run_says_what_each_condition_dropped(run):
    rows = ["1,a,good,5", "2,b,bad,5", "3,c,,", "4,d,ugly,1", ",e,good,"]
    write_lines("t.csv", ["x,text,label,stars", *rows])
    source = {"path": "t.csv", "text": "text", "where": ["stars > 1", "label <> 'bad' OR x = 0"]}
    data = run(tp.Pipeline(source=source, steps={"load": {}}))
    assert (data.ids, data.classes, data.summary["rejected"]) == (["0"], ["good"], [])
    assert "`stars > 1` dropped 3 of 5 rows, 2 of them for an empty cell." in said(data.summary)
    assert "OR x = 0` dropped 1 of 2 rows." in said(data.summary)
    assert (data.summary["filtered"], counts(data)) == (4, {"load": 1})


def test_tightening_a_condition_loses_no_rows_but_emptying_a_table_does(run):
    write_tree("[cat,dog]/[1,2,3,4].png")
    write_lines(
        "m.csv", ["file,ok", *(f"{c}/{n},{n}" for c in ("cat", "dog") for n in range(1, 5))]
    )

    def pipeline(where):
        source = {"path": "set", "join": {"path": "m.csv", "key": "file"}, "where": where}
        return tp.Pipeline(source=source, steps={"load": {"size": 4}})

    assert len(run(pipeline("ok > 0"))) == 8
    data = run(pipeline("ok > 1 AND label = 'dog'"))
    assert (len(data), counts(data), data.classes) == (3, {}, ["dog"])
    write_lines("m.csv", ["file,ok", "dog/2,2"])
    with pytest.raises(tp.TensorprepError, match="max_removed"):
        run(pipeline("ok > 1 AND label = 'dog'"))


def test_features_and_the_labels_own_name(run, real_data):
    frame = pd.read_csv(path := real_data / "tables/penguins/penguins.csv")
    expected = frame.query("island == 'Dream' and body_mass_g > 4000 and species == 'Adelie'")
    condition = "island = 'Dream' AND body_mass_g > 4000 AND species = 'Adelie'"
    source = {"path": path, "label": "species"}
    assert loaded(source).where(condition).ids == [*map(str, expected.index)]
    assert loaded(source | {"where": condition}).ids == [*map(str, expected.index)]


def test_dotted_names_lists_and_awkward_names():
    rows = [
        {"text": f"t{n}", "info": {"Lang": "ab"[n % 2], "n": n}, "tags": ["x"] * n, "Größe cm": n}
        for n in range(4)
    ]
    put("t.jsonl", jsonl(rows))
    condition = (
        """info.lang = 'b' AND info.n > 1.5 AND list_contains(tags, 'x') AND "größe CM" = 3"""
    )
    assert loaded({"path": "t.jsonl", "text": "text"}).where(condition).ids == ["3"]
    assert loaded({"path": "t.jsonl", "text": "text", "where": condition}).ids == ["3"]


def test_a_step_with_a_scalar_or_a_text_counts(data):
    chosen = data.where("letters = 5 AND text LIKE '%3' -- just one")
    assert (chosen.ids, chosen["twice"][:].tolist(), chosen.version) == (
        ["3"],
        [[5, 5]],
        data.version,
    )
    assert torch.equal(chosen["normalise"][0], data["normalise"][3])
    with refused("one number or one text for each row, and 'twice' has more"):
        data.where("twice > 1")


def test_conditions_chain_and_reach_children(data):
    chosen = data.where("id >= 50").where("id % 2 = 1")
    assert chosen.meta["size"].to_pylist() == data.meta["size"].to_pylist()[51::2]
    words = chosen.table("words").where("words <> 'row' AND letters = 6")
    assert words["words"][:] == words.parents == chosen.ids
    assert words.meta["country"] == chosen.meta["country"]
    assert [len(inputs) for inputs, _ in chosen.loader("train", batch_size=3)] == [3, 2]


def test_folds_keep_groups_after_a_condition_and_their_fit_before_one(data):
    for fold in data.where("country IS NOT NULL AND id > 9").folds(3):
        assert len({*fold.where("split = 'val'").meta["country"].to_pylist()}) == 1
    fold = data.folds(2)[0]
    mean = fold.where("letters = 5").stats()["mean"]
    assert torch.equal(mean, data.folds(2)[0].stats()["mean"])


def test_a_state_belongs_to_its_condition(data):
    state = data.where("id < 10").loader("train").state_dict()
    data.where("id < 10").loader("train").load_state_dict(state)
    with refused("chosen rows"):
        data.where("id >= 50").loader("train").load_state_dict(state)


def test_no_row_may_be_left(data):
    none = data.where("false")
    assert len(none) == len(none.meta) == 0
    with refused("where false has no rows"):
        none.loader("train")


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("sise > 1", "no column 'sise'. The rows have: id, split, label, size, score, country"),
        ('country = "FR"', "no column 'FR'.*single quotes"),
        ("size >", "It is no SQL"),
        ("country > 3", "Read as text: 'country'"),
        ("", "A condition is SQL"),
        ("true; select 1", "only what would follow WHERE"),
        ("true) AS BOOLEAN) FROM given; --", "no SQL"),
        ("size > 1 FROM 'secret.csv'", "only what would follow WHERE"),
        ("size IN (SELECT * FROM 'secret.csv')", "only the row's own columns"),
        ("row_number() OVER () < 5", "only the row's own columns"),
        ("size > avg(size)", r"avg\(\) depends on more than the row"),
        ("random() < 0.5", r"random\(\) depends on more than the row"),
        ("hash(id) % 2 = 0", r"md5_number\(id::text\)"),
        ("size LIKE '1%'", "write name::text"),
        ("taken < now()", r"now\(\) depends on more than the row"),
        ("taken < current_date", "differs from run to run"),
        ("read_text('secret.csv') = ''", "Cannot test"),
        ("unnest([true, false])", "one truth value for each row"),
        ("(" * 5000 + "true" + ")" * 5000 + " +", "Cannot test"),
    ],
    ids=lambda text: text[:30],
)
def test_mistakes_and_all_beyond_the_row(data, condition, message):
    Path("secret.csv").write_text("n\n2\n")
    with refused(message):
        data.where(condition)


def test_the_advised_sample_keeps_its_rows_when_the_ids_change_their_type():
    source = {"path": "t.csv", "text": "text", "id": "id", "where": "md5_number(id::text) % 4 = 0"}
    write_lines("t.csv", lines := ["id,text", *(f"{n},Text {n}" for n in range(40))])
    assert 3 < len(sample := loaded(source).ids) < 20
    write_lines("t.csv", [*lines, "x1,More"])
    assert loaded(source).ids[: len(sample)] == sample


def test_the_cell_that_makes_numbers_texts_is_named():
    write_lines("t.csv", ["text,price", "a,1.5", "b,ask us", "c,3"])
    with refused("Read as text: 'price' .it has 'ask us'"):
        tp.plan(tp.Pipeline(source={"path": "t.csv", "text": "text", "where": "price > 2"}))


def test_an_ignored_column_can_be_tested_but_is_not_kept():
    write_lines("t.csv", ["text,consent", "a,agreed", "b,never"])
    source = {"path": "t.csv", "text": "text", "columns": {"consent": "ignore"}}
    data = loaded(source | {"where": "consent = 'agreed'"})
    assert (data.ids, data.meta.column_names) == (["0"], ["id", "split", "label"])
