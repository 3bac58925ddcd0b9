"""Run every kind of source on Dask workers that share neither a network stack nor a folder.

Start it in a network namespace of its own, so that no address here is the machine's.
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import distributed
import fsspec
import httpx

import tensorprep as tp
from tests.cluster import services
from tests.cluster.services import Proxy, s3_server
from tests.helpers import background, eventually
from tests.sources import SOURCES, loading, write_source

HUB = services.HOST = "10.77.0.1"
API, SCHEDULER = f"http://{HUB}:4200/api", f"tcp://{HUB}:8786"
# A worker hides this folder under an empty one, and waits for its end of a cable.
ON_A_HOST = """
mount -t tmpfs none "$PWD" && cd "$PWD" && mkdir tmp
until ip address add 10.77.$0.2/24 dev cable 2>/dev/null; do sleep 0.1; done
ip link set lo up && ip link set cable up && ip route add default via 10.77.$0.1
exec "$@"
"""


def ip(line):
    subprocess.run(["ip", *line.split()], check=True)


def start(stack, *command, **env):
    stack.callback((process := stack.enter_context(background(command, env))).kill)
    return process


def start_worker(stack, number, s3):
    worker = [sys.executable, "-m", "dask", "worker", SCHEDULER, "--host", f"10.77.{number}.2"]
    worker += ["--nthreads", "1", "--no-nanny", "--no-dashboard", "--memory-limit", "0"]
    apart = ["unshare", "--net", "--mount", "sh", "-c", ON_A_HOST, number]
    pid = start(stack, *apart, *worker, AWS_ENDPOINT_URL=s3, OMP_NUM_THREADS="1").pid
    eventually(lambda: os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net"))
    ip(f"link add name host{number} type veth peer name cable netns {pid}")
    ip(f"address add 10.77.{number}.1/24 dev host{number}")
    ip(f"link set host{number} up")


def is_serving():
    with suppress(httpx.HTTPError):
        return httpx.get(f"{API}/health", trust_env=False).is_success


def downloads(proxy, name):
    folder = f"/sets/{name}/"
    return sorted({request.path.partition(folder)[2] for request in proxy.downloaded(folder)})


def main(stack):
    ip("link set lo up")
    ip(f"address add {HUB}/32 dev lo")
    start(stack, sys.executable, "-m", "prefect", "server", "start", "--host", HUB, "--no-ui")
    port = stack.enter_context(s3_server(Path.cwd()))
    here, there = Proxy(port), Proxy(port)
    os.environ.update(AWS_ENDPOINT_URL=f"http://{HUB}:{here.server_port}")
    start(stack, sys.executable, "-m", "dask", "scheduler", "--host", HUB, "--no-dashboard")
    for number in (1, 2):
        start_worker(stack, number, f"http://{HUB}:{there.server_port}")
    client = stack.enter_context(distributed.Client(SCHEDULER, timeout=120, set_as_default=False))
    client.wait_for_workers(2, timeout=120)
    eventually(is_serving)

    found = {}
    for name in SOURCES:
        source = write_source(name, f"sets/{name}")
        fsspec.filesystem("s3").put(f"sets/{name}", f"data/sets/{name}", recursive=True)
        far = loading(source | {"path": f"s3://data/{source['path']}"}, runner=SCHEDULER)
        data = tp.run(far, store="s3://data/store", quiet=True)
        found[name] = {"version": data.version, "here": downloads(here, name)}
        found[name]["there"] = downloads(there, name)
    sees_ours = client.run(os.path.exists, os.path.abspath("sets"))
    Path("found.json").write_text(json.dumps({"sources": found, "sees ours": sees_ours}))


if __name__ == "__main__":
    with ExitStack() as everything:
        main(everything)
