import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorprep.storage.index.catalog import Entry, locate
from tensorprep.storage.keys import as_keys, find, firsts, key_order, mix, row_keys

# Few halves, so that equal keys and keys that differ only in one half are both common.
halves = st.sampled_from([bytes(8), b"\x01" + bytes(7), bytes(7) + b"\x01", b"\xff" * 8])
key_lists = st.lists(st.builds(bytes.__add__, halves, halves), max_size=12)
seeded = settings(derandomize=True, database=None, deadline=None)


@seeded
@given(key_lists, key_lists)
def test_find_agrees_with_a_list(wanted, held):
    expected = [held.index(key) if key in held else -1 for key in wanted]
    assert find(as_keys(wanted), as_keys(held)).tolist() == expected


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
@given(st.lists(key_lists.filter(len), max_size=4), key_lists, st.randoms())
def test_located_rows_are_where_it_says(files, others, draws):
    parts = [*files, others]
    draws.shuffle(parts)
    wanted = [key for part in parts for key in part]
    located = locate([Entry("", None, key_bytes=b"".join(keys)) for keys in files], as_keys(wanted))
    for key, file, offset in zip(wanted, located.files, located.offsets, strict=True):
        assert (file >= 0) == any(key in keys for keys in files)
        assert file < 0 or located.entries[file].keys[offset].tobytes() == key
