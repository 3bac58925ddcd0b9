import numpy as np
import pytest
import torch

from tensorprep.storage.format.ptwriter import save_arrays


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_reads_what_is_written_without_it(mmap):
    arrays = {
        "bytes": np.arange(7, dtype=np.uint8),
        "turned": np.arange(6, dtype=np.float32).reshape(2, 3).T,
        "none": np.empty((0, 16), np.uint8),
        "large": np.array([-(2**62), 2**62]),
    }
    shared = ["\u732b", None]
    metadata = {"a": [shared, shared, 2**40, 0.5, True], "b": {"shared": shared}, "c": {}}
    with open("x.pt", "wb") as file:
        save_arrays({"data": arrays, "metadata": metadata}, file)
    found = torch.load("x.pt", weights_only=True, mmap=mmap)
    assert found["metadata"] == metadata
    torch.testing.assert_close(found["data"], {n: torch.tensor(a) for n, a in arrays.items()})
    assert not any(tensor.data_ptr() % 64 for tensor in found["data"].values())
