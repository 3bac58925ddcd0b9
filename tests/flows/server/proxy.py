"""A proxy on loopback that plays a busy Prefect server."""

import itertools
import re
import select
import socket
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit


class _Relay(BaseRequestHandler):
    def handle(self):
        proxy, head = self.server, self.request.recv(2**16)
        proxy.heads.append(head.decode(errors="replace"))
        route = re.sub(r"[0-9a-f-]{36}", "", head.partition(b"\r\n")[0].decode())
        proxy.tries[route] += 1
        if proxy.tries[route] <= proxy.refusals(route):
            answer = f"HTTP/1.1 {next(proxy.statuses)} Busy\r\nRetry-After: {proxy.retry_after}\r\n"
            self.request.sendall(f"{answer}Content-Length: 0\r\nConnection: close\r\n\r\n".encode())
            while self.request.recv(2**16):  # closing with a body unread would reset the connection
                pass
            return
        if b"upgrade: websocket" not in head.lower():  # one request for each connection
            head = re.sub(rb"(?i)connection: keep-alive\r\n", b"", head, count=1)
            head = head.replace(b"\r\n", b"\r\nConnection: close\r\n", 1)
        with socket.create_connection(proxy.target) as upstream, suppress(OSError):
            upstream.sendall(head)
            other = {upstream: self.request, self.request: upstream}
            while data := (ready := select.select([*other], [], [])[0][0]).recv(2**16):
                other[ready].sendall(data)


@contextmanager
def busy_proxy(server, refusals, retry_after=0):
    """Refuses each route's first requests; `refusals` is their number, or gives it for a route."""
    with ThreadingTCPServer(("127.0.0.1", 0), _Relay) as proxy:
        proxy.daemon_threads, proxy.retry_after = True, retry_after
        proxy.target = "127.0.0.1", urlsplit(server.url).port
        proxy.refusals = refusals if callable(refusals) else lambda _: refusals
        proxy.tries, proxy.heads, proxy.statuses = Counter(), [], itertools.cycle([429, 503])
        proxy.url = f"http://127.0.0.1:{proxy.server_address[1]}/api"
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
