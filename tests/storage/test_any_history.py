"""After any history, a run equals one from scratch and computes only what the store lacks."""

import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import tensorprep as tp
from tests import chats, every_step, jobs
from tests.helpers import (
    artifacts,
    assert_same,
    command,
    counts,
    flip,
    gc,
    page_rows,
    pages,
    verify,
    write_lines,
    write_photo,
)
from tests.volumes import blob, write_nifti

contents, picks, labels = st.integers(0, 9), st.integers(0, 99), st.sampled_from("ab")
kinds, names = st.sampled_from(["photos", "arrays", "table", "texts"]), st.sampled_from(["p", "q"])
sizes = st.sampled_from([2, 1, 3, 2**16])  # of pages
choices = st.fixed_dictionaries(
    {
        "size": st.integers(4, 5),
        "keep": st.booleans(),
        "epochs": st.integers(0, 2),
        "gain": st.integers(1, 2),
    }
)


ANY_EDIT = {"max_removed": 1, "keep_splits": False}


def mine(batch, labels, gain):
    if isinstance(batch, list):
        batch = torch.tensor([[len(text), ord(text[-1])] for text in batch])
    return batch.flatten(1).float().fmod(997) * gain + labels[:, None]


def damage_one(kind, pick, how):
    if files := artifacts(kind):
        how(files[pick % len(files)])


class Dataset:
    """A source, its pipeline, and the rows that each of its steps must hold."""

    def __init__(self, name, kind, choice, freeze):
        self.name, self.kind, self.choice, self.freeze = name, kind, choice, freeze
        self.rows = {0: (100, "a"), 1: (101, "b"), 2: (102, "a"), 3: (103, "b")}  # these stay
        self.written, self.fits, self.latest = {}, {}, set()

    def write(self):
        """Touches only the files that have to change."""
        rows, folder = self.rows.values(), Path(self.name)
        folder.mkdir(exist_ok=True)
        if self.kind == "arrays":
            inputs = [np.random.default_rng(content).random((1, 3, 3)) for content, _ in rows]
            np.savez(folder / "all.npz", x=inputs, y=[label == "b" for _, label in rows])
        elif self.kind == "table":
            lines = (f"{c if c != 3 else ''},w{c % 3},{label}\n" for c, label in rows)
            (folder / "all.csv").write_text("number,word,label\n" + "".join(lines))
        else:
            for number, (_, label) in self.written.items() - self.rows.items():
                if self.rows.get(number, "  ")[1] != label:
                    self.path(number, label).unlink()
            for number, (content, label) in self.rows.items() - self.written.items():
                write_photo(path := self.path(number, label), content, format="PNG")
                if self.kind == "texts":
                    path.write_text(f"text {content}")
        self.written = dict(self.rows)

    def path(self, number, label):
        return Path(self.name, label, f"{number}.{'txt' if self.kind == 'texts' else 'png'}")

    @property
    def epochs(self):
        return self.choice["epochs"] if self.kind in ("photos", "arrays") else 0

    def pipeline(self):
        steps = {"load": {"keep": self.choice["keep"]}}
        if self.kind == "photos":
            steps["load"]["size"] = self.choice["size"]
        if self.epochs:
            steps["augment"] = {"transforms": "RandomHorizontalFlip", "epochs": self.epochs}
        steps["mine"] = {"use": mine, "gain": self.choice["gain"]}
        steps["normalise"] = {"freeze": self.freeze}
        if self.kind == "table":
            steps["normalise"]["input"] = "load"
        return tp.Pipeline(source=self.name, steps=steps, **ANY_EDIT)

    def run(self, how, *arguments):
        """A frozen fit whose input has changed stops a run until it is fitted again."""
        try:
            return how(self.pipeline(), *arguments, quiet=True)
        except tp.TensorprepError as error:
            assert self.freeze
            assert "frozen fit" in str(error)
            return how(self.pipeline(), *arguments, quiet=True, refit=True)

    def needs(self, data):
        """By stored step, each row as the steps down to it and what they read of it."""
        rows = list(self.rows.values())
        if self.kind in ("photos", "texts"):
            rows = [self.rows[int(Path(name).stem)] for name in data.ids]
        copies = [
            (content, label, epoch, split == "train")
            for (content, label), split in zip(rows, data.splits, strict=True)
            for epoch in (range(self.epochs) if self.epochs and split == "train" else [-1])
        ]
        load = self.kind, self.kind == "photos" and self.choice["size"]
        mine = load, bool(self.epochs), self.choice["gain"]
        above, width = (load, 1) if self.kind == "table" else (mine, 3)
        fit = tuple(sorted(copy[:width] for copy in copies if copy[3] and copy[2] <= 0))
        if self.freeze:
            fit, mean = self.fits.setdefault(above, (fit, data.stats()["mean"]))
            torch.testing.assert_close(data.stats()["mean"], mean)
        needs = {
            "load": {(load, copy[0]) for copy in copies},
            "augment": {(load, "augment", copy[0], copy[2]) for copy in copies},
            "mine": {(mine, *copy[:3]) for copy in copies},
            "normalise": {(above, fit, *copy[:width]) for copy in copies},
        }
        return {step: needs[step] for step in data.columns}


class History(RuleBasedStateMachine):
    """`held` models the store that two datasets share, in the terms of the test."""

    dataset = Dataset

    @initialize(
        kinds=st.tuples(kinds, kinds), alike=st.booleans(), choice=choices, freeze=picks, page=sizes
    )
    def start(self, kinds, alike, choice, freeze, page):
        os.environ["TENSORPREP_PAGE_ROWS"] = str(page)
        os.chdir(tempfile.mkdtemp(dir=self.folder))
        self.datasets = {
            name: self.dataset(name, kinds[0] if alike else kind, choice, freeze % 3 == 2)
            for name, kind in zip("pq", kinds, strict=True)
        }
        self.numbers, self.held, self.lost = iter(range(4, 1000)), set(), Counter()
        self.damaged = set()

    @rule(name=names, content=contents, label=labels)
    def add(self, name, content, label):
        self.datasets[name].rows[next(self.numbers)] = content, label

    @rule(
        name=names,
        pick=picks,
        how=st.sampled_from(["edit", "delete", "rename"]),
        content=contents,
        label=labels,
    )
    def change_a_row(self, name, pick, how, content, label):
        rows = self.datasets[name].rows
        if movable := list(rows)[4:]:
            number = movable[pick % len(movable)]
            if how == "edit":
                rows[number] = content, rows[number][1]
            elif how == "rename":
                rows[next(self.numbers)] = rows.pop(number)[0], label
            else:
                del rows[number]

    @rule(name=names, choice=choices)
    def change_steps(self, name, choice):
        self.datasets[name].choice = choice

    @precondition(lambda self: self.held)
    @rule(pick=picks, how=st.sampled_from([flip, Path.unlink]))
    def damage(self, pick, how):
        if not (paths := [path for path in artifacts("*") if path not in self.damaged]):
            return
        artifact = torch.load(path := paths[pick % len(paths)], weights_only=True)
        if len(artifact["keys"]) or not self.datasets["p"].freeze:  # a frozen fit has no remedy
            self.lost[artifact["metadata"]["step"]["key"]] += len(artifact["keys"])
            self.damaged.add(path)
            how(path)

    @precondition(lambda self: self.held)
    @rule(pick=picks, how=st.sampled_from([flip, Path.unlink]))
    def damage_a_page(self, pick, how):
        if paths := sorted(pages() - self.damaged):
            self.damaged.add(path := paths[pick % len(paths)])
            how(path)

    @precondition(lambda self: self.held)
    @rule()
    def lose_the_index(self):
        Path(".tensorprep/index.sqlite").unlink(missing_ok=True)

    @precondition(lambda self: self.held)
    @rule()
    def gc(self):
        gc()
        self.held &= self.datasets["p"].latest | self.datasets["q"].latest  # all that it promises
        assert self.damaged or verify()["ok"]

    @rule(name=names, rows=st.integers(4, 5))
    def preview(self, name, rows):
        (dataset := self.datasets[name]).write()
        assert len(dataset.run(tp.preview, rows)) <= rows

    @precondition(lambda self: self.held and not (self.damaged or self.datasets["p"].freeze))
    @rule()
    def move_to_a_copy(self):
        for name in (name for name, dataset in self.datasets.items() if dataset.latest):
            command("copy", name, "copy")
        shutil.rmtree(".tensorprep")
        os.rename("copy", ".tensorprep")
        self.held &= self.datasets["p"].latest | self.datasets["q"].latest

    @rule(name=names)
    def run(self, name):
        (dataset := self.datasets[name]).write()
        data = dataset.run(tp.run)
        needs, shown = dataset.needs(data), command("show", name)["steps"]
        for step, rows in needs.items():
            if (extra := data.summary["steps"][step]["computed"] - len(rows - self.held)) > 0:
                self.lost[shown[step]["key"]] -= extra
                assert self.lost[shown[step]["key"]] >= 0, f"'{step}' computed rows twice"
        dataset.latest = set().union(*needs.values())
        self.held |= dataset.latest

        shutil.rmtree("scratch", ignore_errors=True)
        with page_rows(2**16):
            afresh = tp.run(dataset.pipeline(), store="scratch", quiet=True)
        if dataset.freeze:
            data.columns.remove("normalise")
            data.version = afresh.version
        assert_same(data, afresh)
        if "load" in data.columns and not dataset.epochs:
            expected = mine(data["load"][:], data.labels, dataset.choice["gain"])
            torch.testing.assert_close(data["mine"][:], expected, rtol=0, atol=0, equal_nan=True)

    def teardown(self):
        for name in getattr(self, "datasets", ()):
            self.run(name)


class Dag(Dataset):
    """An edit of a row changes its photo, its caption, or both."""

    def __init__(self, name, kind, choice, freeze):
        super().__init__(name, "photos", choice, False)

    def write(self):
        shutil.rmtree(self.name, ignore_errors=True)
        for number, (content, label) in self.rows.items():
            parts = (content, content) if content >= 100 else (content % 3, content // 2)
            every_step.write_row(self.path(number, label), *parts)

    def pipeline(self):
        return every_step.pipeline(self.name, **self.choice).model_copy(update=ANY_EDIT)


class DagHistory(History):
    """Here the store's own files tell what it holds."""

    dataset = Dag

    def stored(self):
        """By file, less those of expansions, which give a parent's known children again."""
        found = {
            p: torch.load(p, weights_only=True) for p in artifacts("*") if p not in self.damaged
        }
        return {
            path: {
                (content["metadata"]["step"]["key"], bytes(key)) for key in content["keys"].tolist()
            }
            for path, content in found.items()
            if content["metadata"]["step"]["name"] not in every_step.TABLES
        }

    @rule(name=names)
    def run(self, name):
        (dataset := self.datasets[name]).write()
        before = self.stored()
        data = tp.run(dataset.pipeline(), quiet=True)
        self.held = set().union(*before.values()) | {name}
        for path, rows in self.stored().items():
            assert path in before or not rows & self.held, (
                f"{path} has rows that were computed twice"
            )
        dataset.latest = {name}

        shutil.rmtree("scratch", ignore_errors=True)
        with page_rows(2**16):
            afresh = tp.run(dataset.pipeline(), store="scratch", quiet=True)
        assert_same(data, afresh, tables=every_step.TABLES)
        for part in ("rejected", "dropped"):
            assert data.summary[part] == afresh.summary[part]
        assert not any(
            step["computed"] != 0 for step in tp.plan(dataset.pipeline())["steps"].values()
        )


WORDS = [f"w{n}" for n in range(6)]


@tp.step(expand=True)
def words(text):
    return text.split()


@tp.step(per_row=True)
def weigh(word):
    """It rejects a child until its file has come, and makes infinity of a file that holds 0."""
    if not os.path.exists(f"weights/{word}"):
        raise tp.Reject("it has no weight")
    return torch.tensor(1.0) / int(Path(f"weights/{word}").read_text())


class SideFileHistory(RuleBasedStateMachine):
    """Children that are rejected or read files, through edits, gc, copies and damage."""

    @initialize(page=sizes, keep=st.booleans())
    def start(self, page, keep):
        os.environ["TENSORPREP_PAGE_ROWS"] = str(page)
        os.chdir(tempfile.mkdtemp(dir=History.folder))
        Path("weights").mkdir()
        for word in ["always", *WORDS[:3]]:
            Path("weights", word).write_text("1")
        self.texts, self.keep = ["always w0 w5", "always w1 w4 w2"], keep
        self.run()

    @rule(chosen=st.lists(st.sampled_from(WORDS), max_size=3))
    def add_a_text(self, chosen):
        self.texts.append(" ".join(["always", *chosen]))

    @rule(word=st.sampled_from(WORDS), weight=st.none() | st.integers(0, 3))
    def change_a_file(self, word, weight):
        Path("weights", word).unlink(missing_ok=True)
        if weight is not None:
            Path("weights", word).write_text(str(weight))

    @rule(pick=picks)
    def lose_a_file(self, pick):
        paths = [*artifacts("*"), *sorted(Path(".tensorprep/probes").iterdir())]
        paths[pick % len(paths)].unlink()
        self.run()

    @rule(how=st.sampled_from(["gc", "copy"]))
    def clean_up(self, how):
        version = self.run()
        if how == "gc":
            gc()
        else:
            command("copy", "data", "copy")
            shutil.rmtree(".tensorprep")
            os.rename("copy", ".tensorprep")
        again = tp.run(self.pipeline(), quiet=True)
        assert (again.version, counts(again), verify()["ok"]) == (version, {}, True)

    @rule()
    def compare(self):
        self.run()

    def pipeline(self):
        steps = {"load": {}, "words": words, "weigh": {"use": weigh, "keep": self.keep}}
        steps |= {"twice": lambda batch: batch * 2, "pool": {}}
        return tp.Pipeline(source=self.texts, steps=steps, max_rejected=1, split={"train": 1})

    def run(self):
        data = tp.run(self.pipeline(), quiet=True)
        shutil.rmtree("scratch", ignore_errors=True)
        afresh = tp.run(self.pipeline(), store="scratch", quiet=True)
        assert_same(data, afresh, tables=["words"])
        assert data.summary["rejected"] == afresh.summary["rejected"]
        return data.version


@tp.step(external=True, retries=0)
def ask(text, prompt):
    return jobs.post(prompt + text, os.environ["SERVICE_URL"])


@tp.step(per_row=True)
class Score:
    def __init__(self, file):
        self.gain = int(Path(file).read_text())

    def __call__(self, answer):
        return self.gain * sum(answer.encode())


class ServiceHistory(RuleBasedStateMachine):
    """A paid step, and a class below it. `known` has the answers that the store must hold."""

    @initialize(page=sizes)
    def start(self, page):
        os.environ["TENSORPREP_PAGE_ROWS"] = str(page)
        os.chdir(tempfile.mkdtemp(dir=History.folder))
        self.texts, self.prompt, self.parallel, self.known = ["always", "w0"], "a", False, {}
        self.change_the_file(1)
        self.compare()

    @rule(chosen=st.lists(st.sampled_from(WORDS), max_size=4))
    def change_texts(self, chosen):
        self.texts = ["always", *chosen]

    @rule(prompt=st.sampled_from("abc"), parallel=picks)
    def change_steps(self, prompt, parallel):
        self.prompt, self.parallel = prompt, parallel % 8 == 1

    @rule(gain=st.integers(1, 3))
    def change_the_file(self, gain):
        Path("gain").write_text(str(gain))

    @rule(calls=st.integers(0, 2))
    def stop_early(self, calls):
        self.run(max_calls=calls)

    @rule(word=st.sampled_from(WORDS))
    def fail(self, word):
        with patch.object(self.service, "trouble", lambda text, _: 500 if word in text else None):
            self.run()

    @rule(pick=picks, how=st.sampled_from([flip, Path.unlink]))
    def damage_rows(self, pick, how):
        if paths := artifacts("custom"):
            how(paths[pick % len(paths)])
        self.compare()

    @rule(how=st.sampled_from(["gc", "rm", "index", "copy"]))
    def clean_up(self, how):
        if how in ("rm", "copy"):
            self.compare()
        if how == "rm":
            command("rm", "data", "--yes")
        if how == "index":
            Path(".tensorprep/index.sqlite").unlink(missing_ok=True)
        elif how == "copy":
            command("copy", "data", "copy")
            shutil.rmtree(".tensorprep")
            os.rename("copy", ".tensorprep")
            self.known = {self.prompt + t: self.known[self.prompt + t] for t in self.texts}
        else:
            gc()

    @rule()
    def compare(self):
        data, answers = self.run(), [self.known[self.prompt + text] for text in self.texts]
        gain = int(Path("gain").read_text())
        assert data["ask"][:] == answers
        assert data["score"][:].tolist() == [gain * sum(answer.encode()) for answer in answers]

    def run(self, **options):
        steps = {"load": {}, "ask": {"use": ask, "prompt": self.prompt}}
        steps["score"] = {"use": Score, "file": "gain", "parallel": self.parallel}
        pipeline = tp.Pipeline(source=self.texts, steps=steps, **ANY_EDIT)
        self.service.answers.clear()
        try:
            return tp.run(pipeline, quiet=True, yes=True, workers=1, **options)
        except tp.TensorprepError as error:
            assert "Its answers are kept" in str(error)
        finally:
            for question, (answer,) in self.service.answers.items():
                assert question not in self.known, f"{question} was paid for twice"
                self.known[question] = answer


class JoinHistory(RuleBasedStateMachine):
    """Photos with two joined tables and a condition. `held` has the values that the store has."""

    @initialize(page=sizes, in_parts=st.booleans())
    def start(self, page, in_parts):
        os.environ["TENSORPREP_PAGE_ROWS"] = str(page)
        os.chdir(tempfile.mkdtemp(dir=History.folder))
        self.photos, self.least, self.in_parts = {0: 100, 1: 101}, 0, in_parts
        self.tables = {"meta": {n: ("a", f"text {n % 3}", 2) for n in range(6)}, "fixes": {}}
        self.held, self.metas = set(), {}
        self.compare()

    @rule(number=st.integers(2, 7), content=st.none() | contents)
    def change_a_photo(self, number, content):
        self.photos[number] = content

    @rule(
        table=st.sampled_from(["meta", "fixes"]),
        number=st.integers(2, 7),
        line=st.none()
        | st.tuples(
            st.none() | labels, st.none() | st.sampled_from(WORDS), st.none() | st.integers(0, 3)
        ),
    )
    def change_a_line(self, table, number, line):
        self.tables[table][number] = line
        self.compare()

    @rule(least=st.integers(0, 2))
    def change_the_condition(self, least):
        self.least = least

    @rule(how=st.sampled_from(["gc", "copy", "index", "damage"]))
    def clean_up(self, how):
        latest = self.run()
        if how == "index":
            Path(".tensorprep/index.sqlite").unlink()
        elif how == "damage":
            for path in Path(".tensorprep/runs").glob("*/*.parquet"):
                path.unlink()
        elif how == "copy":
            command("copy", "pets", "copy")
            shutil.rmtree(".tensorprep")
            os.rename("copy", ".tensorprep")
        else:
            gc()
        self.held &= latest if how in ("gc", "copy") else self.held

    @rule()
    def compare(self):
        self.run()

    def run(self):
        pipeline = self.write()
        data, expected = tp.run(pipeline, quiet=True), self.expected()
        columns = (data.meta[name].to_pylist() for name in ("label", "caption", "stars"))
        numbers = [int(Path(name).stem) for name in data.ids]
        assert dict(zip(numbers, zip(*columns, strict=True), strict=True)) == expected
        assert data["caption"][:] == [expected[number][1] for number in numbers]
        needs = {("image", self.photos[n]) for n in expected}
        needs |= {("caption", caption) for _, caption, _ in expected.values()}
        assert not Counter(counts(data)) - Counter(step for step, _ in needs - self.held)
        self.held |= needs
        shutil.rmtree("scratch", ignore_errors=True)
        with page_rows(2**16):
            afresh = tp.run(pipeline, store="scratch", quiet=True)
        assert_same(data, afresh)
        assert data.meta == afresh.meta == self.metas.setdefault(data.version, data.meta)
        return needs

    def expected(self):
        rows = {}
        for number in (n for n, content in self.photos.items() if content is not None):
            lines = (self.tables[name].get(number) or [None] * 3 for name in ("fixes", "meta"))
            row = tuple(new if new is not None else old for new, old in zip(*lines, strict=True))
            if None not in row and row[2] >= self.least:
                rows[number] = row
        return rows

    def write(self):
        shutil.rmtree("photos", ignore_errors=True)
        for number, content in (item for item in self.photos.items() if item[1] is not None):
            write_photo(f"photos/{'xy'[number % 2]}/{number:03}.png", content)
        for name, lines in self.tables.items():
            rows = ([number, *line] for number, line in lines.items() if line)
            cells = (",".join("" if cell is None else str(cell) for cell in row) for row in rows)
            write_lines(f"{name}.csv", ["file,kind,caption,stars", *cells])
        source = (
            {"parts": {n: f"photos/{n}" for n in "xy"}} if self.in_parts else {"path": "photos"}
        )
        source["join"] = [{"path": f"{name}.csv", "key": "file"} for name in self.tables]
        source |= {
            "label": "kind",
            "fields": ["image", "caption"],
            "where": f"stars >= {self.least}",
        }
        steps = {"image": {"use": "load", "size": 4}, "caption": {"use": "load"}}
        return tp.Pipeline(source=source, steps=steps, name="pets", max_rejected=1, **ANY_EDIT)


class TidiedHistory(RuleBasedStateMachine):
    """A history in which gc may run, or the index be lost, at any time."""

    @rule(how=st.sampled_from(["gc", "index"]))
    def clean_up(self, how):
        gc() if how == "gc" else Path(".tensorprep/index.sqlite").unlink(missing_ok=True)


class ChatHistory(TidiedHistory):
    """Conversations in two files, whose answers are chains of near copies, cleaned and scored."""

    @initialize(page=sizes)
    def start(self, page):
        os.environ["TENSORPREP_PAGE_ROWS"] = str(page)
        os.chdir(tempfile.mkdtemp(dir=History.folder))
        self.answers, self.quoted, self.loss = {0: 100, 1: 200, 2: 0, 3: 1, 4: 2}, 9, "assistant"
        self.model = chats.small_model()
        self.compare()

    @rule(number=st.integers(2, 7), content=st.none() | contents)
    def change_an_answer(self, number, content):
        self.answers[number] = content

    @rule(quoted=contents, loss=st.sampled_from(["assistant", "all"]))
    def change_the_benchmark_and_the_loss(self, quoted, loss):
        self.quoted, self.loss = quoted, loss

    @rule(
        kind=st.sampled_from(["minhash", "dedupe", "chat"]),
        pick=picks,
        how=st.sampled_from([flip, Path.unlink]),
    )
    def damage(self, kind, pick, how):
        damage_one(kind, pick, how)

    @rule()
    def compare(self):
        data = tp.run(pipeline := self.write(), quiet=True)
        fresh = tp.run(pipeline, store=tempfile.mkdtemp(dir="."), quiet=True)
        assert (data.version, data["load"][:]) == (fresh.version, fresh["load"][:])
        for column in ("chat", "logprobs"):
            torch.testing.assert_close(data[column][:], fresh[column][:])
        assert counts(tp.run(pipeline, quiet=True)) == {}

    def write(self):
        def words(first, count):
            return " ".join(f"w{number}" for number in range(first, first + count))

        for file in range(2):
            answers = (c for n, c in self.answers.items() if n % 2 == file and c is not None)
            rows = [{"prompt": "Go on", "completion": words(2 * c, 40)} for c in answers]
            chats.write_rows(rows, f"chats/{file}.jsonl")
        write_lines("test.txt", [words(2 * self.quoted + 30, 13)])
        steps = {"load": {}, "dedupe": {"jaccard": 0.75}, "decontaminate": {"against": "test.txt"}}
        steps |= {
            "chat": {"model": self.model, "loss": self.loss},
            "logprobs": {"model": self.model},
        }
        return tp.Pipeline(source="chats", steps=steps, split={"train": 1}, **ANY_EDIT)


class DrawnHistory(TidiedHistory):
    """Volumes with masks, and a time series. Their patches and windows must not be stale either."""

    @initialize(page=sizes)
    def start(self, page):
        os.environ["TENSORPREP_PAGE_ROWS"] = str(page)
        os.chdir(tempfile.mkdtemp(dir=History.folder))
        self.spacing, self.readings = None, dict.fromkeys(range(8), 0)
        self.change_a_case(0, 100, 100, 1)
        self.compare()

    @rule(
        number=st.integers(1, 3), scan=contents, mask=st.none() | contents, side=st.integers(1, 2)
    )
    def change_a_case(self, number, scan, mask, side):
        affine = np.diag([side, -1, 2, 1])
        write_nifti(f"scans/images/{number}.nii.gz", blob(scan), affine)
        Path(f"scans/labels/{number}.nii").unlink(missing_ok=True)
        if mask is not None:  # it fits its volume only if their sides agree
            write_nifti(f"scans/labels/{number}.nii", blob(mask) % 3, np.diag([1, -1, 2, 1]))

    @rule(spacing=st.sampled_from([None, 1.5, 3]))
    def change_the_spacing(self, spacing):
        self.spacing = spacing

    @rule(day=st.integers(5, 14), content=st.none() | contents)
    def change_a_reading(self, day, content):
        self.readings[day] = content

    @rule(pick=picks, how=st.sampled_from([flip, Path.unlink]))
    def damage(self, pick, how):
        damage_one("load", pick, how)

    @rule()
    def compare(self):
        for pipeline in self.write():
            data = tp.run(pipeline, quiet=True)
            fresh = tp.run(pipeline, store=tempfile.mkdtemp(dir="."), quiet=True)
            assert_same(data, fresh)
            torch.testing.assert_close([*data.loader("train")], [*fresh.loader("train")])
            assert counts(tp.run(pipeline, quiet=True)) == {}

    def write(self):
        days = ((day, c) for day, c in self.readings.items() if c is not None)
        write_lines("days.csv", ["day,level", *(f"2024-01-{d + 1:02},{c}.{d}" for d, c in days)])
        options = {"split": {"train": 1}, "max_rejected": 1, **ANY_EDIT}
        steps = {"scan": {"use": "load", "spacing": self.spacing}, "normalise": {"stats": "row"}}
        patches = {"column": "normalise", "target": "mask", "patch": 4, "foreground": 0.5}
        steps["mask"], series = {"use": "load"}, {"path": "days.csv", "time": "day"}
        yield tp.Pipeline(source="scans", steps=steps, loaders=patches, **options)
        yield tp.Pipeline(source=series, loaders={"window": 2, "max_gap": "2d"}, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("machine", "share"),
    [
        (History, 1),
        (DagHistory, 3),
        (SideFileHistory, 3),
        (ServiceHistory, 3),
        (JoinHistory, 3),
        (ChatHistory, 5),
        (DrawnHistory, 3),
    ],
)
def test_any_history(tmp_path, service, machine, share):
    History.folder, ServiceHistory.service = tmp_path, service
    quick = settings(
        max_examples=int(os.environ.get("TENSORPREP_TEST_HISTORIES", "10")) // share,
        stateful_step_count=30,
        derandomize=True,
        database=None,
        phases=[Phase.generate],  # shrinking would take hours
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    with page_rows(2):  # each history has its own
        run_state_machine_as_test(machine, settings=quick)
