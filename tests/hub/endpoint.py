"""An endpoint for the webhook or for spans, on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "s3cret" * 50


class Endpoint(ThreadingHTTPServer):
    """It answers with the `statuses` in turn, and then with the last. None is no answer at all."""

    def __init__(self, *statuses, retry_after=None):
        self.retry_after = retry_after
        self.statuses = list(statuses or [200])
        self.posts, self.requests = [], []
        self.closing = threading.Event()
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/services/{SECRET}/?sig=1"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        statuses = self.server.statuses
        self.server.requests.append((self.path, self.headers))
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.posts.append(json.loads(body) if "json" in self.headers["Content-Type"] else body)
        if (status := statuses.pop(0) if len(statuses) > 1 else statuses[0]) is None:
            self.server.closing.wait()
            return
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        if self.server.retry_after:
            self.send_header("Retry-After", self.server.retry_after)
        self.end_headers()

    def log_message(self, *_):
        pass
