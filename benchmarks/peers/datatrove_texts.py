"""Find near copies with datatrove's four stages of MinHash, at its default settings."""

import os
import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter

if __name__ == "__main__":
    config, cores = minhash.MinhashConfig(), os.cpu_count()
    stages = [
        ([JsonlReader(sys.argv[1]), minhash.MinhashDedupSignature("trove/signatures")], cores),
        ([minhash.MinhashDedupBuckets("trove/signatures", "trove/buckets")], config.num_buckets),
        ([minhash.MinhashDedupCluster("trove/buckets", "trove/copies")], 1),
        (
            [
                JsonlReader(sys.argv[1]),
                minhash.MinhashDedupFilter("trove/copies"),
                JsonlWriter("trove/kept", compression=None),
            ],
            cores,
        ),
    ]
    for number, (steps, tasks) in enumerate(stages):
        LocalPipelineExecutor(steps, tasks, cores, logging_dir=f"trove/logs/{number}").run()
