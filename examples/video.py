"""One vector for each clip: the mean of its frames' embeddings.

Usage: python examples/video.py FOLDER    (of files such as PERSON/CLASS/1.mp4)
"""

import sys

import tensorprep as tp


def pipeline(folder: str) -> tp.Pipeline:
    return tp.Pipeline(
        source={"path": folder, "type": "video", "pattern": "{group}/{label}/*"},
        steps={"load": {}, "frames": {"per_second": 2}, "normalise": {}, "embed": {}, "pool": {}},
    )


if __name__ == "__main__":
    data = tp.run(pipeline(sys.argv[1]))
    print(data["frames"].shape, data["embed"].shape, data["pool"].shape)
