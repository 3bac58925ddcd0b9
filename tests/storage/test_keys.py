from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorprep.storage.format.artifact import rows_name
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.locating import Entry, locate
from tensorprep.storage.joins import contains, find, firsts, key_order
from tensorprep.storage.keys import as_keys, content_key, mix, row_keys

# Few halves, so that equal keys and keys that differ only in one half are both common.
halves = st.sampled_from([bytes(8), b"\x01" + bytes(7), bytes(7) + b"\x01", b"\xff" * 8])
key_lists = st.lists(st.builds(bytes.__add__, halves, halves), max_size=40)
seeded = settings(derandomize=True, database=None, deadline=None)


@pytest.fixture(scope="module", autouse=True, params=["65536", "1"])
def _page_rows(request):
    with patch.dict("os.environ", TENSORPREP_PAGE_ROWS=request.param):
        yield


@seeded
@given(key_lists, key_lists)
def test_find_agrees_with_a_list(wanted, held):
    expected = [held.index(key) if key in held else -1 for key in wanted]
    assert find(as_keys(wanted), as_keys(held)).tolist() == expected


@seeded
@given(key_lists, key_lists, key_lists)
def test_contains_agrees_with_a_list(start, wanted, held):
    wanted, held = start + wanted, start + held
    assert contains(as_keys(held), as_keys(wanted)).tolist() == [key in held for key in wanted]


@seeded
@given(key_lists)
def test_firsts_marks_each_key_once(keys):
    assert firsts(as_keys(keys)).tolist() == [keys.index(k) == at for at, k in enumerate(keys)]


@seeded
@given(key_lists)
def test_key_order_ignores_the_given_order(keys):
    forward, backward = as_keys(keys), as_keys(reversed(keys))
    assert forward[key_order(forward)].tobytes() == backward[key_order(backward)].tobytes()


def test_a_mixed_key_depends_on_the_key_the_value_and_its_meaning():
    keys = row_keys(np.array([[1], [1], [2]]), "rows")
    mixed = [*mix(keys, "label", np.array([0, 1, 0])), *mix(keys[:1], "epoch", np.array([0]))]
    assert len({key.tobytes() for key in [*mixed, *keys[1:]]}) == 6


@seeded
@given(st.lists(key_lists.filter(len), min_size=1, max_size=4), key_lists, st.randoms())
def test_located_rows_are_where_it_says(files, others, draws):
    parts = [*files, others]
    draws.shuffle(parts)
    wanted = [key for part in parts for key in part]
    held = {f"load/step/{rows_name('step', as_keys(keys))}.pt": keys for keys in files}
    entries = [Entry(name, None, "step", "rows", len(keys), keys[0]) for name, keys in held.items()]
    for left in (entries, entries, entries[1:]):  # the index has them by then
        located = locate(
            left, as_keys(wanted), lambda e: as_keys(held[e.name]), Index(Path("index"))
        )
        for key, file, offset in zip(wanted, located.files, located.offsets, strict=True):
            assert (file >= 0) == any(key in held[entry.name] for entry in left)
            assert file < 0 or held[located.entries[file].name][offset] == key


def test_row_keys_are_the_hashes_of_their_bytes():
    for rows in (np.zeros((3, 0)), np.zeros((0, 2)), np.arange(90_000).reshape(-1, 3)[:, ::2]):
        expected = [content_key(b'"rows"' + row.tobytes()) for row in rows]
        assert row_keys(rows, "rows").tolist() == expected
