import json
from pathlib import Path

import pytest
import torch

from tests.helpers import small

METADATA = """format kind key step params inputs description shape dtype device mean std min max
    created_at checksum libraries hub_commit flow_run_id"""


def test_every_file_opens_with_plain_torch_and_has_json_metadata(run, server, photos):
    data = run(small(photos))
    files = {
        path: torch.load(path, weights_only=True) for path in Path(".tensorprep").rglob("*.pt")
    }
    folders = [path.parent.name if path.stem == data.version else path.parts[-3] for path in files]
    assert sorted(folders) == ["embed", "load", "normalise", "versions"]
    for path, content in files.items():
        metadata = content["metadata"]
        assert json.loads(json.dumps(metadata, allow_nan=False)) == metadata
        assert metadata["key"] == path.stem
        assert (content["keys"].dtype, content["keys"].shape[1]) == (torch.uint8, 16)
        if path.parent.name != "versions":
            assert metadata["step"]["key"] == path.parent.name
            assert set(METADATA.split()) <= set(metadata)
            assert metadata["flow_run_id"] == data.summary["flow_run_id"]
        if metadata["kind"] == "rows":
            values = content["data"].double()
            assert torch.equal(content["data"], data[path.parts[-3]][:])
            measured = [values.mean(), values.std(correction=0), values.min(), values.max()]
            stated = [metadata[name] for name in ("mean", "std", "min", "max")]
            assert stated == pytest.approx([value.item() for value in measured])


def test_a_column_indexes_like_a_tensor(run, photos):
    column = run(small(photos))["normalise"]
    whole = column[:]
    assert (column.shape, column.dtype) == ((24, 3, 32, 32), torch.float32)
    mask = torch.arange(24) % 3 == 0
    for index in (
        3,
        -1,
        slice(2, 20, 5),
        slice(0, 0),
        [5, 0, 5],
        torch.tensor([-2, 1]),
        mask,
        (1, 0),
    ):
        assert torch.equal(column[index], whole[index])
    with pytest.raises(IndexError, match="only 24 rows"):
        column[24]
    with pytest.raises(TypeError, match=r"data\.row"):
        column["cat/0000.png"]
