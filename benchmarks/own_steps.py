"""A service with 0.3 s of latency, and a step of pure Python on every core."""

import asyncio
import os
import threading
import time
from argparse import Namespace
from pathlib import Path

from benchmarks.harness import TENSORPREP, measure, median, print_table, server

LATENCY = 0.3
STEPS = """
import asyncio, os, urllib.request
import tensorprep as tp

@tp.step(external=True)
def on_threads(text, port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}", text.encode()) as reply:
        return reply.read().decode()

async def with_async(text, port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"POST / HTTP/1.0\\r\\nContent-Length: {len(text)}\\r\\n\\r\\n{text}".encode())
    reply = await reader.read()
    writer.close()
    return reply.decode()

@tp.step(per_row=True)
def count(text):
    return sum(n * n % len(text) for n in range(300_000))
"""


class Service:
    """Answers each request with 1 kB, and notes when each came."""

    def __init__(self) -> None:
        self.arrivals: list[float] = []
        loop = asyncio.new_event_loop()
        starting = asyncio.start_server(self._answer, "127.0.0.1", 0, backlog=1024)
        self.port = loop.run_until_complete(starting).sockets[0].getsockname()[1]
        threading.Thread(target=loop.run_forever, daemon=True).start()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(head.lower().split(b"content-length:")[1].split()[0]))
        self.arrivals.append(time.monotonic())
        await asyncio.sleep(LATENCY)
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + os.urandom(500).hex().encode())
        writer.close()


def command(rows: int, step: str) -> list[str]:
    """Write a pipeline, and return the command that runs it into an empty store."""
    Path("texts.txt").write_text("".join(f"Question {n}\n" for n in range(rows)))
    Path("p.yaml").write_text(f"source: texts.txt\nsteps: {{load: {{}}, mine: {{{step}}}}}")
    return [*TENSORPREP, "run", "p.yaml", "--store", f"store-{time.monotonic_ns()}"]


def calls(service: Service, rows: int, function: str, concurrency: int, rate: int = 0) -> list:
    step = f"use: 'steps:{function}', port: {service.port}, concurrency: {concurrency}"
    service.arrivals.clear()
    cost = measure(*command(rows, step + f", rate: {rate}/s" * bool(rate)))
    assert len(service.arrivals) == rows
    reached = rows / (service.arrivals[-1] + LATENCY - service.arrivals[0])
    share = f"{reached / (rate or concurrency / LATENCY):.1%}"
    return [function, concurrency, rate or "", rows, reached, share, cost.seconds, cost.megabytes]


def pure_python(rows: int, rounds: int) -> list:
    steps = [f"use: 'steps:count', parallel: {parallel}" for parallel in ("false", "true")]
    costs = [[measure(*command(rows, step)) for step in steps] for _ in range(rounds)]
    one, every = (median(each).seconds for each in zip(*costs, strict=True))
    return [rows, one, every, one / every]


def main(options: Namespace) -> None:
    Path("steps.py").write_text(STEPS)
    service = Service()
    cases = [
        (1_024, "with_async", 16),
        (1_024, "on_threads", 16),
        (1_024, "with_async", 64, 50),
        (2_048, "with_async", 64),
        (20_480, "with_async", 64),
    ]
    headings = ["step", "concurrency", "rate", "rows", "calls/s", "of the limit", "s", "peak MB"]
    with server():
        print_table("A service", headings, (calls(service, *case) for case in cases))
        headings = ["rows", "one process, s", "parallel, s", "times as fast"]
        gains = (pure_python(rows, options.rounds) for rows in (2_000, 8_000))
        print_table("Pure Python", headings, gains)
