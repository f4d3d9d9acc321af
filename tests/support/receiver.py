"""A webhook on loopback, which answers as it is told to."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

SECRET = "T0k3n-of-the-hook"
SILENCE, TRICKLE = "silence", "trickle"


class Request(NamedTuple):
    at: float
    path: str
    headers: dict
    body: dict
    status: object


class Receiver:
    def __init__(self, *answers, then=200):
        """An answer is a status, a status with headers, SILENCE or TRICKLE. After them, it answers `then`.

        That may also be a function of the request's body.
        """
        self.requests, self._closed, answers = [], threading.Event(), list(answers)
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                answer = answers.pop(0) if answers else then(body) if callable(then) else then
                status, headers = answer if isinstance(answer, tuple) else (answer, {})
                receiver.requests.append(Request(time.monotonic(), self.path, dict(self.headers), body, status))
                if status in (SILENCE, TRICKLE):
                    while not receiver._closed.wait(0.05):
                        self.wfile.write(b"H" * (status == TRICKLE))
                    return
                self.send_response(status, f"at {self.path}")  # Many servers quote the path in their errors.
                for name, value in {**headers, "Content-Length": "0"}.items():
                    self.send_header(name, value)
                self.end_headers()

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http://{self.address}/hook/{SECRET}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    @property
    def taken(self):
        return [request.body for request in self.requests if request.status == 200]

    @property
    def events(self):
        return [body["event"] for body in self.taken]
