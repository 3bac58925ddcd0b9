"""What the best device here gives, beside the CPU. They need no pytest, and pass without a GPU."""

import tempfile
import unittest
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.bare import (
    CPU,
    DEVICE,
    NO_ROWS,
    Embedding,
    by_script,
    resnet18,
    worst_cosine,
    write_photos,
)
from tensorprep.storage.batch import Batch
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.tensors import standardise, to_numbers
from tensorprep.tasks.core.runtime.devices import upload
from tensorprep.tasks.core.runtime.numerics import own_generators
from tensorprep.tasks.steps.normalise.run import Normaliser

ON_CUDA = DEVICE.type == "cuda"


@cache
def photos():
    """A folder that lasts as long as the process, its files, and a plain script's embeddings."""
    folder = tempfile.TemporaryDirectory()
    files = write_photos(Path(folder.name), 300 if ON_CUDA else 6)
    return folder, files, by_script(resnet18(), Path(folder.name), CPU)


class Models(unittest.TestCase):
    def setUp(self):
        _, self.files, self.expected = photos()

    def test_fp32_on_many_threads_gives_what_the_cpu_gives(self):
        found = Embedding(resnet18())(self.files, threads=8)
        on_cpu = Embedding(resnet18(), CPU)(self.files)
        torch.testing.assert_close(found, on_cpu, atol=1e-4, rtol=1e-4)
        self.assertGreater(worst_cosine(found, self.expected), 0.999)

    def test_16_bits_are_near(self):
        for precision in ("bf16", "fp16") if ON_CUDA else ("bf16",):
            found = Embedding(resnet18(), precision=precision)(self.files)
            self.assertEqual(found.dtype, torch.float32)
            self.assertGreater(torch.cosine_similarity(found, self.expected).min(), 0.999)

    def test_the_callers_tf32_and_autocast_do_not_apply(self):
        usual = (embed := Embedding(resnet18()))(self.files, threads=1)
        torch.set_float32_matmul_precision("medium")
        self.addCleanup(torch.set_float32_matmul_precision, "highest")
        with torch.autocast(DEVICE.type, torch.bfloat16):
            torch.testing.assert_close(embed(self.files, threads=1), usual)

    def test_batches_shrink_until_they_fit(self):
        class Greedy(nn.Module):
            def forward(self, images):
                if len(images) > 2:
                    torch.empty(2**50, dtype=torch.uint8, device=images.device)
                return images.mean((2, 3))

        found = Embedding(Greedy())(self.files)
        means = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        torch.testing.assert_close(found, Embedding(means, CPU)(self.files), atol=1e-4, rtol=0)

    @unittest.skipUnless(ON_CUDA, "needs a CUDA device")
    def test_memory_does_not_grow_with_threads_or_runs(self):
        embed, peaks = Embedding(resnet18()), []
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        for threads in (1, 16, 16, 16):
            embed(self.files * 8, threads)
            peaks.append(torch.cuda.max_memory_reserved())
        self.assertLess(peaks[-1], 1.5 * peaks[1])


class Values(unittest.TestCase):
    def test_pixels_are_normalised_as_on_the_cpu(self):
        pixels = np.random.default_rng(0).integers(0, 256, (5, 3, 8, 8), np.uint8)
        mean, std = np.random.default_rng(1).uniform(0.2, 0.6, (2, 3, 1, 1))
        scale = Normaliser("n", {"mean": mean, "std": std}, DEVICE, fitted=True, from_model=False)
        found = to_numbers(scale(pixels, NO_ROWS))
        np.testing.assert_allclose(found, standardise(pixels, mean, std), atol=1e-6)

    def test_a_batch_finds_its_bad_rows_and_comes_back(self):
        values = torch.ones(4, 3)
        values[2, 1] = torch.nan
        there = upload(values, DEVICE)
        batch = Batch(
            {"dense": there, "ragged": Ragged.of([*there])}, upload(torch.arange(4), DEVICE)
        )
        self.assertEqual(batch.non_finite().tolist(), [False, False, True, False])
        back = batch.take(np.array([3, 0])).on_cpu()
        self.assertEqual(
            (back.targets.tolist(), back.values["ragged"].values.is_cpu), ([3, 0], True)
        )

    def test_a_steps_draws_leave_the_callers_generator(self):
        draws = []
        for count in (0, 5):
            torch.manual_seed(1)
            with own_generators():
                torch.rand(count, device=DEVICE)
            draws.append(torch.rand(3, device=DEVICE))
        torch.testing.assert_close(*draws)


if __name__ == "__main__":
    unittest.main()
