"""Conversations are read from every common layout, with no setting."""

import json
import textwrap

import pandas as pd
import pytest
import yaml

import tensorprep as tp
from tests.chats import CALL, TOOL, rejections, turns, write_rows
from tests.helpers import counts, loaded, planned, refused, said, write_lines

PLAIN = turns("Hi there", " Hello,\nyou ", system="Be brief.")
SHARED = [{"from": "human", "value": "Hi there"}, {"from": "gpt", "value": " Hello,\nyou "}]
LAYOUTS = {
    "messages": {"messages": PLAIN},
    "capitals": {"Messages": [{"Role": t["role"].title(), "Content": t["content"]} for t in PLAIN]},
    "sharegpt": {"conversations": SHARED, "system": "Be brief."},
    "system_message": {"conversations": SHARED, "system_message": "Be brief."},
    "alpaca": {
        "instruction": "Hi there",
        "input": "",
        "output": " Hello,\nyou ",
        "system": "Be brief.",
    },
    "completion": {"prompt": "Hi there", "completion": " Hello,\nyou ", "system": "Be brief."},
    "turns": {"prompt": PLAIN[:2], "completion": PLAIN[2:]},
}
PROMPT, GOOD, BAD = (
    turns("Hi", "Yes?", "Well"),
    *({"role": "assistant", "content": t} for t in ("Good day", "Go away")),
)
SIDES = ("chosen", "rejected")
PAIRS = {
    "explicit": {"prompt": PROMPT, "chosen": [GOOD], "rejected": [BAD]},
    "implicit": {"chosen": [*PROMPT, GOOD], "rejected": [*PROMPT, BAD]},
    "both": {"prompt": "Well", "chosen": [*PROMPT, GOOD], "rejected": [*PROMPT, BAD]},
    "sharegpt": {"conversations": PROMPT, "chosen": GOOD, "rejected": BAD},
    "ultrafeedback": {
        "prompt": "Hi",
        "messages": [*PROMPT, GOOD],
        "chosen": [*PROMPT, GOOD],
        "rejected": [*PROMPT, BAD],
    },
    "supervised": {"messages": [*PROMPT, GOOD], "chosen": "Good day", "rejected": "Go away"},
    "overlapping": {"prompt": PROMPT, "chosen": [PROMPT[2], GOOD], "rejected": [PROMPT[2], BAD]},
    "history": {"messages": PROMPT[:2], "chosen": [PROMPT[2], GOOD], "rejected": [PROMPT[2], BAD]},
    "padded": {
        "prompt": turns("Hi\n", "Yes?", "Well\n"),
        "chosen": [*PROMPT, GOOD],
        "rejected": [*PROMPT, BAD],
    },
    "labelled": {
        "prompt": PROMPT,
        "chosen_response": [GOOD],
        "rejected_response": [BAD],
        "label": 0,
    },
    "twice": {"prompt": PROMPT, "input": PROMPT, "chosen": "Good day", "rejected": "Go away"},
    "context": {"context": PROMPT, "chosen": "Good day", "rejected": "Go away"},
    "alpaca": {
        "instruction": "Well",
        "history": [["Hi", "Yes?"]],
        "chosen": "Good day",
        "rejected": "Go away",
    },
    "openai": {
        "input": {"messages": PROMPT},
        "preferred_output": [GOOD],
        "non_preferred_output": [BAD],
    },
    "continued": {
        "prompt": PROMPT[:1],
        "chosen": [*PROMPT[1:], GOOD],
        "rejected": [*PROMPT[1:], BAD],
    },
    "answered": {"prompt": PROMPT[:2], "chosen": [PROMPT[2], GOOD], "rejected": [PROMPT[2], BAD]},
    "transcript": {
        side: f"\n\nHuman: Hi\n\nAssistant: Yes?\n\nHuman: Well\n\nAssistant: {answer['content']}"
        for side, answer in {"chosen": GOOD, "rejected": BAD}.items()
    },
}


def saved(rows, how):
    if how == "memory":
        return rows
    frame, path = pd.DataFrame(rows), f"chats.{how}"
    writers = {
        "jsonl": lambda: write_rows(rows, path),
        "json": lambda: write_lines(path, [json.dumps(rows, indent=1)]),
        "parquet": lambda: frame.to_parquet(path),
        "csv": lambda: frame.to_csv(path, index=False),
    }
    writers[how]()
    return path


@pytest.mark.parametrize("how", ["jsonl", "json", "parquet", "csv", "memory"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_conversation(layout, how):
    assert loaded(saved([LAYOUTS[layout]] * 2, how))["load"][0] == {"messages": PLAIN}


@pytest.mark.parametrize("how", ["jsonl", "parquet"])
@pytest.mark.parametrize("layout", PAIRS)
def test_each_layout_gives_the_same_pair(layout, how):
    assert loaded(saved([PAIRS[layout]], how))["load"][0] == PAIRS["explicit"]


def test_files_of_several_layouts_are_one_source_and_one_row_of_work(run):
    for name, row in LAYOUTS.items():
        write_rows([row], f"chats/{name}.jsonl")
    data = run("chats")
    assert (len(data), counts(data)) == (len(LAYOUTS), {"load": 1})
    assert "Read as conversations" in said(data.summary)
    write_rows([PAIRS["explicit"]], "chats/pairs.jsonl")
    with refused("pairs.jsonl has preference pairs"):
        run("chats")


def test_alpacas_input_and_history_and_the_answers_inside_a_prompt():
    alpaca = {
        "instruction": "Add these",
        "input": "1 2",
        "output": "3",
        "history": [["Hi", "Yes?"]],
    }
    assert loaded([alpaca])["load"][0]["messages"] == turns("Hi", "Yes?", "Add these\n\n1 2", "3")
    (found,) = loaded([{"prompt": PROMPT, "completion": [GOOD]}])["load"]
    assert [turn.get("weight") for turn in found["messages"]] == [None, 0, None, None]


@pytest.mark.parametrize("how", ["jsonl", "parquet"])
def test_tools_and_their_calls(how):
    other = CALL | {"function": {"name": "time", "arguments": {"zone": "CET"}}}
    rows = [
        {
            "messages": [
                *turns("Is it cold?"),
                {"role": "assistant", "content": None, "tool_calls": [call]},
                {"role": "tool", "content": "-3"},
            ],
            "tools": [TOOL],
        }
        for call in (CALL, other)
    ]
    found = loaded(saved(rows, how))["load"][:]
    assert [row["messages"][1] for row in found] == [
        {"role": "assistant", "tool_calls": [call]} for call in (CALL, other)
    ]
    assert found[0]["tools"] == [TOOL]


def test_calls_as_openai_and_sharegpt_spell_them():
    function = CALL["function"]
    quoted = function | {"arguments": json.dumps(function["arguments"])}
    openai = [
        *turns("Cold?"),
        {"role": "assistant", "function_call": quoted},
        {"role": "function", "content": "-3"},
    ]
    said_by = {"human": "Cold?", "function_call": json.dumps(function), "observation": "-3"}
    sharegpt = [{"from": who, "value": text} for who, text in said_by.items()]
    write_rows([{"messages": openai, "functions": [TOOL["function"]]}], "chats/a.jsonl")
    write_rows(
        [{"conversations": sharegpt, "tools": json.dumps([TOOL["function"]])}], "chats/b.jsonl"
    )
    one, other = loaded("chats")["load"]
    assert one == other
    assert (one["tools"], one["messages"][1]["tool_calls"][0]["function"]) == ([TOOL], function)


def test_typed_content_keeps_its_parts_and_gives_up_its_reasoning():
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "output_text", "text": "Yes"}]
    answer = loaded([{"messages": turns("Hi", parts)}])["load"][0]["messages"][1]
    assert answer == {
        "role": "assistant",
        "content": [{"type": "text", "text": "Yes"}],
        "reasoning_content": "Hm.",
    }


MALFORMED = {
    "turn 2 of its messages has the role 'robot'": [
        *turns("Hi"),
        {"role": "robot", "content": "a"},
    ],
    "turn 2 of its messages has no role": [*turns("Hi"), {"content": "a"}],
    "turn 2 of its messages has no content": [*turns("Hi"), {"role": "assistant"}],
    "turn 2 of its messages is an empty answer": turns("Hi", " "),
    "neither a text nor a list": turns({"a": 1}, "b"),
    "arguments that are no JSON object": [
        {"role": "assistant", "function_call": {"name": "f", "arguments": "{a"}}
    ],
    "it has no messages": [],
    "its messages are no list of turns": "Hello there",
}


def test_a_malformed_conversation_is_rejected_with_its_line_and_its_cause(run):
    rows = [{"messages": messages} for messages in (PLAIN, *MALFORMED.values())]
    data = run(tp.Pipeline(source=write_rows(rows), max_rejected=1))
    found = {row["id"]: row["reason"] for row in data.summary["rejected"]}
    assert (len(data), data["load"][0]) == (1, {"messages": PLAIN})
    for line, cause in enumerate(MALFORMED, 2):
        assert cause in found[f"chats.jsonl, line {line}"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rejected": None}, "its rejected is empty"),
        ({"rejected": [GOOD]}, "are the same"),
        ({"prompt": None}, "it has no prompt"),
        ({"chosen": turns("a", "b"), "rejected": turns("c", "d")}, "different prompts"),
        ({"chosen": turns("a", "b"), "rejected": turns("a", "d")}, "has text that"),
        ({"prompt": "a", "input": "b c"} | {s: turns("a", s) for s in SIDES}, "has text that"),
        (
            {"prompt": turns("a", system="b")} | {s: turns("a", s, system="c") for s in SIDES},
            "different system prompts",
        ),
        ({"chosen": json.dumps([GOOD])[:-9]}, "is cut or is no JSON"),
        ({"context": [101, 2023]}, "its context is neither a text"),
        ({"context": {"pages": 3}}, "its context is neither a text"),
        ({"rejected": "\n\nHuman: Hi\n\nAssistant: "}, "is an empty answer"),
    ],
)
def test_a_malformed_pair_is_rejected(run, changes, cause):
    rows = [PAIRS["explicit"], PAIRS["explicit"] | changes]
    (reason,) = rejections(run(tp.Pipeline(source=write_rows(rows), max_rejected=1)))
    assert cause in reason


def test_columns_of_other_titles_and_the_rest_as_metadata():
    path = write_rows(
        [{"question": f"What is {n}?", "answer": n, "level": n % 2} for n in range(4)]
    )
    fields = {"chat": {"column": ["question", "answer"], "as": "chat"}}
    steps = {"chat": {"use": "load"}}
    data = tp.run(
        tp.Pipeline(source={"path": path, "fields": fields, "where": "level = 1"}, steps=steps),
        quiet=True,
    )
    assert [row["messages"] for row in data["chat"]] == [
        turns(f"What is {n}?", str(n)) for n in (1, 3)
    ]
    assert data.meta["level"].to_pylist() == [1, 1]


def test_features_with_such_titles_stay_features():
    votes = write_lines("votes.csv", ["chosen,rejected,label", "3,4,a", "5,6,b"])
    assert "Read as a table" in said(planned(votes))
    lines = [f"Is it {n % 2} good?,Strongly {'dis' * (n % 3 > 0)}agree,{n}" for n in range(12)]
    assert "Read as a table" in said(
        planned(write_lines("poll.csv", ["question,response,age", *lines]))
    )
    chats = write_rows([{"prompt": "Say hi", "completion": "Hi there"}] * 2)
    assert "Read as a table" in said(planned({"path": chats, "type": "table"}))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"prompt": "Translate it", "input": "Salut", "output": "Hi"},
            turns("Translate it\n\nSalut", "Hi"),
        ),
        (
            {"question": "Who is?", "context": "Ann is", "response": "Ann"},
            turns("Who is?\n\nAnn is", "Ann"),
        ),
        (
            {"prompt": "Q: Who is? A:", "question": "Who is?", "response": "Ann"},
            turns("Q: Who is? A:", "Ann"),
        ),
        ({"messages": turns("Who is?"), "completion": "Ann"}, turns("Who is?", "Ann")),
        ({"messages": turns("Who is?", "Ann"), "response": "Ann"}, turns("Who is?", "Ann")),
        (
            {"prompt": "List it", "completion": '[{"from": "bob"}]'},
            turns("List it", '[{"from": "bob"}]'),
        ),
        ({"prompt": "Human: x\nAssistant:", "completion": "y"}, turns("Human: x\nAssistant:", "y")),
        ({"prompt": "Add 2 to", "input": "2", "output": "4"}, turns("Add 2 to\n\n2", "4")),
        (
            {"question": "Who is?", "context": ["A b", "C"], "response": "A"},
            turns("Who is?\n\nA b\n\nC", "A"),
        ),
        ({"prompt": turns("Who?"), "context": "A b", "completion": "A"}, turns("Who?\n\nA b", "A")),
        ({"prompt": turns("Add 2 to"), "input": "2", "output": "4"}, turns("Add 2 to\n\n2", "4")),
        ({"input": turns("Who is?"), "output": "Ann"}, turns("Who is?", "Ann")),
        (
            {"question": "Who is?", "prompt": "Who is?\nA. Ann\nAnswer:", "output": "A"},
            turns("Who is?\nA. Ann\nAnswer:", "A"),
        ),
        ({"prompt": "你好", "completion": "你好吗"}, turns("你好", "你好吗")),
    ],
)
def test_no_part_of_a_prompt_or_an_answer_is_lost(row, expected):
    assert loaded(write_rows([row]))["load"][0] == {"messages": expected}


@pytest.mark.parametrize("title", ["instruction", "input"])
def test_a_prompt_that_gives_the_answers_away_stops_the_run(title):
    rows = [
        {title: f"Say {n}", "output": f"It is {n}", "prompt": f"Q: Say {n}\nA: It is {n}</s>"}
        for n in range(4)
    ]
    rows[0]["prompt"] = "Q: Say"
    with refused('ends with the rows\' answers(?s:.*)columns: {"prompt": "ignore"}'):
        loaded(path := write_rows(rows))
    data = loaded({"path": path, "columns": {"prompt": "ignore"}})
    assert data["load"][1]["messages"] == turns("Say 1", "It is 1")


def test_a_pairs_tool_calls_count_once():
    question = turns("Cold?")
    work = [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "-3"}]
    apart = {"prompt": question, "chosen": [*work, GOOD], "rejected": [BAD]}
    whole = {side: question + apart[side] for side in SIDES}
    for sides in (whole, {side: apart[side] for side in SIDES}):
        assert loaded([{"messages": whole["chosen"]} | sides])["load"][0] == apart
    after = {"prompt": question + work, "chosen": [GOOD], "rejected": [BAD]}
    assert loaded([after | {side: work + after[side] for side in SIDES}])["load"][0] == after


def test_a_prompt_that_ends_with_its_answer_by_chance_is_kept():
    rows = [
        {
            "question": "Who is?",
            "prompt": "Who is? Ann, or else and only else Bob",
            "response": name,
        }
        for name in ("Bob", "Ann")
    ]
    assert {row["messages"][0]["content"] for row in loaded(rows)["load"]} == {rows[0]["prompt"]}


def test_turns_that_pandas_took_from_parquet_to_csv_and_a_cell_that_is_cut(run):
    pd.DataFrame([PAIRS["implicit"]] * 4).to_parquet("pairs.parquet")
    table = pd.read_parquet("pairs.parquet")
    table.loc[0] = [str(cell)[:-20] for cell in table.loc[0]]
    table.to_csv("pairs.csv", index=False)
    data = run(tp.Pipeline(source="pairs.csv", max_rejected=1))
    assert data["load"][:] == [PAIRS["explicit"]] * 3
    assert rejections(data) == ["its chosen starts as a list of turns, but is cut or is no JSON"]


def test_messages_with_a_third_answer_are_no_prompt(run):
    rows = [PAIRS["supervised"], PAIRS["supervised"] | {"chosen": "Good night"}]
    (reason,) = rejections(run(tp.Pipeline(source=write_rows(rows), max_rejected=1)))
    assert "neither its chosen nor its rejected" in reason


def test_named_columns_keep_their_history():
    path = write_rows([{"query": "Well", "reply": "Fine", "history": [["Hi", "Yes?"]]}])
    source = {"path": path, "fields": {"chat": {"column": ["query", "reply"], "as": "chat"}}}
    data = tp.run(tp.Pipeline(source=source, steps={"chat": {"use": "load"}}), quiet=True)
    assert data["chat"][0]["messages"] == turns("Hi", "Yes?", "Well", "Fine")


@pytest.mark.parametrize("weight", [0, 0.0, False, "0", "False"])
def test_a_weight_of_nothing_in_any_spelling(weight):
    (row,) = loaded([{"messages": [PROMPT[0], GOOD | {"weight": weight}]}])["load"]
    assert row["messages"][1] == GOOD | {"weight": 0}


def test_a_call_with_another_weight_keeps_its_own_turn():
    calling = {"role": "assistant", "tool_calls": [CALL]}
    each = [[*turns("Cold?", "Let me see"), calling | more] for more in ({}, {"loss": False})]
    merged, apart = (row["messages"] for row in loaded([{"messages": m} for m in each])["load"])
    assert (merged[1]["tool_calls"], apart[2]) == ([CALL], calling | {"weight": 0})


def test_a_table_with_images_is_not_read_without_them():
    path = write_rows([{"conversations": SHARED, "image": "lost.jpg"}])
    with pytest.raises(tp.TensorprepError):
        loaded(path)
    assert len(loaded({"path": path, "columns": {"image": "ignore"}})) == 1


def test_a_real_file_for_kto(real_data):
    path = real_data / "chat/messages.json"
    good = sum(row["label"] for row in json.loads(path.read_text()))
    assert len(loaded({"path": path, "where": pasted(path)["where"]})) == good < 300
    assert len(loaded({"path": path, "label": "label"})) == 300


@pytest.mark.parametrize(("name", "rows"), {"sharegpt": 500, "preferences": 300}.items())
def test_real_files(real_data, name, rows):
    data = loaded(real_data / f"chat/{name}.json")
    assert (len(data), data.summary["rejected"]) == (rows, [])


def judged(*labels):
    return [
        {"prompt": f"Say {n}", "completion": f"It is {n}", "label": label, "level": n}
        for n, label in enumerate(labels)
    ]


def pasted(source):
    """Return the settings that a stop offers."""
    with refused("may mark answers not to learn") as stop:
        loaded(source)
    return yaml.safe_load(textwrap.dedent(str(stop.value).partition("\n")[2]))


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("good", "bad"), [(True, False), (1, 0), (0, -1), (1.0, 0.0), ("Yes", "No"), ("good", "BAD")]
)
def test_answers_that_are_marked_as_bad_are_not_learnt_unasked(suffix, good, bad):
    table, path = pd.DataFrame(judged(good, bad, good)), f"judged.{suffix}"
    if suffix == "jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        getattr(table, f"to_{suffix}")(path, index=False)
    lines = pasted(path)
    assert loaded({"path": path, "where": lines["where"]}).meta["level"].to_pylist() == [0, 2]
    assert len(loaded({"path": path, "label": lines["label"]})) == 3


def test_marks_count_beside_other_settings_and_topics_are_none():
    path = write_rows(judged(True, False, True))
    assert pasted({"path": path, "where": "level > 0"})["where"] == ["level > 0", "label"]
    assert pasted({"parts": {"one": path}})["where"] == ["label"]
    assert len(loaded({"parts": {"one": path}, "where": "label"})) == 2
    assert pasted(judged(False, False))["where"] == ["label"]
    assert len(loaded(judged("maths", "code", "maths"))) == 3


def test_marks_that_a_file_gives_names_to():
    from datasets import ClassLabel, Dataset

    marks = ClassLabel(names=["good", "bad"])
    Dataset.from_list(judged(0, 1, 0)).cast_column("label", marks).to_parquet("named.parquet")
    source = {"path": "named.parquet", "where": pasted("named.parquet")["where"]}
    assert loaded(source).meta["level"].to_pylist() == [0, 2]
