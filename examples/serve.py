"""An HTTP service that takes up a newly saved model without a restart.

pip install flask waitress
python examples/serve.py wildlife --port 8000
curl --data-binary @heron.jpg http://127.0.0.1:8000/
curl --form image=@heron.jpg http://127.0.0.1:8000/
"""

import argparse
import logging
import threading
import time
from pathlib import Path

import waitress
from flask import Flask, abort, request
from PIL import Image
from werkzeug.exceptions import HTTPException

from continual_prompts import AutoContinualModel, UnreadableImageError

MAX_BYTES = 32 * 2**20  # of one request


class Service:
    def __init__(self, folder, port):
        self.manifest = Path(folder) / "continual_config.json"  # a save replaces this file last
        self.seen = self.manifest.read_bytes()
        self.model = self.load()
        app = Flask(__name__)
        app.config["MAX_CONTENT_LENGTH"] = MAX_BYTES
        app.post("/")(self.classify)
        app.register_error_handler(HTTPException, lambda error: ({"error": error.description}, error.code))
        app.register_error_handler(413, lambda error: ({"error": f"Send at most {MAX_BYTES:,} bytes."}, 413))
        # Requests queue for a few threads, which bounds the memory that decoding takes.
        self.server = waitress.create_server(app, host="127.0.0.1", port=port, threads=4)

    def classify(self):
        if request.mimetype == "multipart/form-data":
            images = [file.read() for _, file in request.files.items(multi=True)]
        else:
            images = [request.get_data()]
        if len(images) != 1:
            abort(400, f"Send one file, not {len(images)}.")
        model = self.model  # which another thread may replace
        try:
            classes = model.predict(images, top_k=3)[0]
        except UnreadableImageError as error:
            abort(400, str(error))
        return [one | {"version": model.version} for one in classes]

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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="a saved model")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any that is free")
    parser.add_argument("--every", type=float, default=5, help="seconds between looks at the folder")
    options = parser.parse_args()
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # it would report each request that waits
    service = Service(options.folder, options.port)
    threading.Thread(target=service.server.run, daemon=True).start()
    print(f"Serving on http://127.0.0.1:{service.server.effective_port}/", flush=True)
    while True:
        time.sleep(options.every)
        service.refresh()


if __name__ == "__main__":
    main()
