"""Made-up texts and conversations, put together from runs of the words of real speeches."""

import json
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

RUN = 10  # words


class Writer:
    def __init__(self, speeches: Path, seed: int = 0) -> None:
        files = sorted(speeches.glob("*.txt"))
        self._words = [word for file in files for word in file.read_text().split()]
        self.random = random.Random(seed)

    def text(self, least: int, most: int) -> str:
        """Return a text of so many runs of words."""
        count = self.random.randint(least, most)
        starts = (self.random.randrange(len(self._words) - RUN) for _ in range(count))
        return " ".join(word for start in starts for word in self._words[start : start + RUN])

    def with_copies(self, count: int) -> Iterator[str]:
        """Yield texts, of which a tenth are earlier ones with up to 7 words replaced."""
        recent: list[str] = []
        for _ in range(count):
            if recent and self.random.random() < 0.1:
                words = self.random.choice(recent).split()
                for _ in range(self.random.randrange(8)):
                    words[self.random.randrange(len(words))] = self.random.choice(self._words)
                recent.append(" ".join(words))
            else:
                recent.append(self.text(5, 24))
            yield recent[-1]

    def conversation(self) -> list[dict[str, str]]:
        runs = {"user": (1, 6), "assistant": (2, 16)}
        turns = [*runs] * self.random.randint(1, 3)
        return [{"role": role, "content": self.text(*runs[role])} for role in turns]


def write_lines(path: Path, rows: Iterable[Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
