"""Cut documents into chunks, embed those, and average them into one vector for each document.

Usage: python examples/retrieval.py FOLDER_OF_TEXT_FILES "A QUESTION"
"""

import sys

import tensorprep as tp


def pipeline(folder: str) -> tp.Pipeline:
    steps = {"load": {}, "chunk": {"tokens": 256, "overlap": 32}, "embed": {}, "pool": {}}
    return tp.Pipeline(source=folder, steps=steps)


def answer(folder: str, question: str) -> tuple[str, str]:
    """The nearest chunk's document, and its text."""
    chunks = tp.run(pipeline(folder)).table("chunk")
    ((nearest, _),) = chunks.nearest(question, k=1, column="embed")
    return chunks.parents[chunks.ids.index(nearest)], chunks.row(nearest)["chunk"]


if __name__ == "__main__":
    print(*answer(*sys.argv[1:]), sep="\n")
