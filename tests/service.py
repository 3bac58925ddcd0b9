"""A paid service on loopback. It counts its calls, samples its answers, and fails on request."""

import json
import random
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Service(ThreadingHTTPServer):
    """`trouble(text, call)` may return a status, with headers or not, or the seconds to stall."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.trouble, self.latency = lambda text, call: None, 0
        self.calls, self.paid, self.answers, self.times = Counter(), Counter(), {}, []
        self.sample = lambda text: f"{text}: {random.SystemRandom().random()}"
        self.in_flight = self.most_in_flight = 0
        self.lock = threading.Lock()

    def handle_error(self, request, client_address):
        """A client that was killed has hung up."""

    def answer(self, text):
        with self.lock:
            self.calls[text] += 1
            self.times.append(time.monotonic())
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
            trouble = self.trouble(text, self.calls[text])
        time.sleep(trouble if isinstance(trouble, float) else self.latency)
        with self.lock:
            self.in_flight -= 1
            if isinstance(trouble, int | tuple):
                return (*trouble, "") if isinstance(trouble, tuple) else (trouble, {}, "")
            self.paid[text] += 1
            answer = self.sample(text)
            self.answers.setdefault(text, []).append(answer)
            return 200, {}, answer


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        text = self.rfile.read(int(self.headers["Content-Length"])).decode()
        if is_chat := self.path.endswith("/chat/completions"):
            text = json.loads(text)["messages"][-1]["content"]
        status, headers, answer = self.server.answer(text)
        if is_chat:
            answer = json.dumps({"choices": [{"message": {"content": answer}}]})
            headers = headers | {"Content-Type": "application/json"}
        if status == 401:
            answer = json.dumps(
                {"error": {"message": f"Wrong key: {self.headers['Authorization']}"}}
            )
        with suppress(OSError):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(answer.encode())}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.encode())

    def log_message(self, *_):
        pass


@contextmanager
def running():
    with Service() as service:
        threading.Thread(target=service.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield service
        finally:
            service.shutdown()
