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
    data = tp.run(pipeline(folder))
    chunks, wanted = data.table("chunk"), data.transform([question], "pool")[0]
    nearest = int((chunks["embed"][:] @ wanted).argmax())
    return chunks.parents[nearest], chunks["chunk"][nearest]


if __name__ == "__main__":
    print(*answer(*sys.argv[1:]), sep="\n")
