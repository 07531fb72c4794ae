"""A webhook endpoint on loopback."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import override


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append(
            (dict(self.headers), self.rfile.read(int(self.headers["Content-Length"])))
        )
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 204)
        self.end_headers()

    @override
    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 100


@contextmanager
def run_webhook_receiver():
    """Yield a server that records `requests` as (headers, body) and returns `statuses`, then 204."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.url, server.requests, server.statuses = f"http://127.0.0.1:{server.server_port}", [], []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
