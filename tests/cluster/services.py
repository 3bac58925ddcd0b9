"""An S3 server, a proxy that watches it, and a Dask cluster: all on loopback."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import fsspec

from tests.helpers import background, eventually

HOST = "127.0.0.1"
CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "test-key",
    "AWS_SECRET_ACCESS_KEY": "test-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
}
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


@contextmanager
def s3_server(folder):
    """SeaweedFS if `weed` is on the PATH, else moto. It takes the environment's credentials."""
    parts = [
        f"{part}.port{grpc}"
        for part in ("s3", "master", "volume", "filer")
        for grpc in ("", ".grpc")
    ]
    ports = dict(zip(parts, free_ports(len(parts)), strict=True))
    port = ports["s3.port"]
    command = ["moto_server", "-H", HOST, "-p", port]
    if shutil.which("weed"):
        command = ["weed", "server", "-s3", f"-dir={folder}", f"-ip={HOST}", f"-ip.bind={HOST}"]
        command += [f"-s3.ip.bind={HOST}", "-s3.port.iceberg=0", "-master.telemetry=false"]
        command += ["-volume.max=200", "-master.volumeSizeLimitMB=100", "-volume.minFreeSpace=0"]
        command += ["-volume.preStopSeconds=0", *(f"-{name}={n}" for name, n in ports.items())]

    def takes_objects():
        with suppress(OSError):
            socket.create_connection((HOST, port)).close()
            files = fsspec.filesystem("s3", endpoint_url=f"http://{HOST}:{port}")
            files.makedirs("data", exist_ok=True)
            files.pipe_file("data/probe", b"x" * 9999)
            return True

    with background(command, cwd=folder, **QUIET) as process:
        try:
            eventually(takes_objects)
            yield port
        finally:
            process.kill()


class Proxy(ThreadingHTTPServer):
    """Notes each request, and fails the next ones in the ways that `faults` lists."""

    request_queue_size = 128

    def __init__(self, port):
        super().__init__((HOST, 0), _Relay)
        self.target, self.requests, self.faults = port, [], []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def downloaded(self, part):
        return [r for r in self.requests if r.method == "GET" and part in r.path.partition("?")[0]]

    def handle_error(self, *_):
        pass  # a client that hangs up


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = None
        with suppress(IndexError):
            fault = self.server.faults.pop()
        if fault == "drop":
            self.close_connection = True
            return
        if fault == "throttle":
            content = b"" if self.command == "HEAD" else b"<Error><Code>SlowDown</Code></Error>"
            status, headers = 503, [("Content-Length", len(content))]
        elif fault == "expired":
            content = b"" if self.command == "HEAD" else b"<Error><Code>ExpiredToken</Code></Error>"
            status, headers = 400, [("Content-Length", len(content))]
        else:
            upstream = http.client.HTTPConnection(HOST, self.server.target)
            passed = {k: v for k, v in self.headers.items() if k.lower() != "expect"}
            upstream.request(self.command, self.path, body, passed)
            answer = upstream.getresponse()
            status, content = answer.status, answer.read()
            upstream.close()
            if fault == "short" and "?" not in self.path:
                content = content[: len(content) // 2]
            dropped = (
                "transfer-encoding",
                "connection",
                "content-length" * (self.command != "HEAD"),
            )
            headers = [(k, v) for k, v in answer.getheaders() if k.lower() not in dropped]
            headers += [("Content-Length", len(content))] * (self.command != "HEAD")
        self.server.requests.append(
            SimpleNamespace(method=self.command, path=self.path, bytes=len(content))
        )
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay


@contextmanager
def dask_cluster(folder, worker_envs=({}, {})):
    """Each worker has a folder and a cache of its own, as on a host of its own."""
    import distributed

    dask, local = (
        [sys.executable, "-m", "dask"],
        ["--host", HOST, "--dashboard-address", f"{HOST}:0", "--no-dashboard"],
    )
    file = folder / "scheduler.json"
    with ExitStack() as stack:
        command = [*dask, "scheduler", *local, "--port", "0", "--scheduler-file", file]
        stack.callback(stack.enter_context(background(command, cwd=folder, **QUIET)).kill)
        eventually(lambda: file.exists() and file.read_text().endswith("}"))
        address, workers = json.loads(file.read_text())["address"], []
        for number, env in enumerate(worker_envs):
            (home := folder / f"host-{number}").mkdir()
            command = [
                *dask,
                "worker",
                address,
                *local,
                "--nthreads",
                "1",
                "--no-nanny",
                "--name",
                number,
                "--memory-limit",
                "0",
            ]
            env = {
                "TENSORPREP_CACHE": str(home / "cache"),
                "PREFECT_HOME": str(home),
                "OMP_NUM_THREADS": "1",
            } | env
            workers.append(stack.enter_context(background(command, env, cwd=home, **QUIET)))
            stack.callback(workers[-1].kill)
        client = stack.enter_context(distributed.Client(address, set_as_default=False))
        client.wait_for_workers(len(workers), timeout=120)
        yield SimpleNamespace(address=address, workers=workers, client=client)
