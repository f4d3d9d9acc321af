"""A TCP proxy on loopback that can cut every connection through it."""

import contextlib
import socket
import threading
import time


class Proxy:
    def __init__(self, port, cut_after_bytes=None, host="127.0.0.1"):
        """`cut_after_bytes` cuts each connection in the middle of whatever it is sending at that point."""
        self.cuts, self.drops_requests = 0, False
        self.bytes_passed, self.bytes_a_second = 0, None
        self._far = host, port
        self._budget = cut_after_bytes
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        _close(self._listener)
        self.cut()

    def cut(self):
        sockets, self._sockets = self._sockets, []
        self.cuts += len(sockets) // 2
        _close(*sockets)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                try:
                    far = socket.create_connection(self._far)
                except OSError:
                    near.close()
                    continue
                for one in (near, far):
                    one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets += [near, far]
                for pair in ((near, far, True), (far, near, False)):
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, sink, is_request):
        passed = 0
        with contextlib.suppress(OSError):
            while data := source.recv(self.bytes_a_second // 10 if self.bytes_a_second else 65536):
                self.bytes_passed += len(data)
                if (rate := self.bytes_a_second) and not is_request:
                    time.sleep(min(len(data) / rate, 0.1))
                if not (is_request and self.drops_requests):
                    sink.sendall(data)
                if self._budget and (passed := passed + len(data)) > self._budget:
                    self.cuts += 1
                    break
        _close(source, sink)


def _close(*sockets):
    for one in sockets:
        with contextlib.suppress(OSError):
            one.shutdown(socket.SHUT_RDWR)
        one.close()
