"""An HTTP service that takes up a newly saved model without a restart.

python examples/serve.py wildlife --port 8000
curl --data-binary @heron.jpg http://127.0.0.1:8000/
"""

import argparse
import json
import logging
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from PIL import Image

from continual_prompts import AutoContinualModel

MAX_BYTES = 32 * 2**20  # of one image


class Service(ThreadingHTTPServer):
    def __init__(self, folder, port):
        self.manifest = Path(folder) / "continual_config.json"  # a save replaces this file last
        self.seen = self.manifest.read_bytes()
        self.model = self.load()
        super().__init__(("127.0.0.1", port), Handler)

    def load(self):
        model = AutoContinualModel.from_pretrained(self.manifest.parent)
        model.predict([Image.new("RGB", (32, 32))])  # so that a model that cannot answer never goes live
        return model

    def refresh(self):
        """Take up the folder's model if it is new. One that fails is tried again, since it may be half copied."""
        try:
            manifest = self.manifest.read_bytes()
            if manifest != self.seen:
                self.model = self.load()  # requests that have begun finish with the old one
                self.seen = manifest
        except Exception as error:
            logging.warning("Still serving the old model: %s", error)


class Handler(BaseHTTPRequestHandler):
    timeout = 30  # seconds, for a client that stops sending

    def do_POST(self):
        length = self.headers.get("Content-Length", "")
        if not (length.isdecimal() and 0 < int(length) <= MAX_BYTES):
            return self.reply(400, {"error": f"Send one image of at most {MAX_BYTES:,} bytes, with a Content-Length."})
        try:
            (classes,) = self.server.model.predict([self.rfile.read(int(length))], top_k=3)
        except ValueError as error:
            return self.reply(400, {"error": str(error)})
        return self.reply(200, classes)

    def reply(self, status, document):
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="a saved model")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any that is free")
    parser.add_argument("--every", type=float, default=5, help="seconds between looks at the folder")
    options = parser.parse_args()
    service = Service(options.folder, options.port)
    threading.Thread(target=service.serve_forever, daemon=True).start()
    print(f"Serving on http://127.0.0.1:{service.server_port}/", flush=True)
    while True:
        time.sleep(options.every)
        service.refresh()


if __name__ == "__main__":
    main()
