"""Pictures to send to an export, and the comparison of its answers with `kdet.predict`."""

from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from threading import Thread

import numpy as np
from PIL import Image

from kdet.evaluation.types import Detections


def mixed_pictures(arrays, folder):
    """Files of mixed sizes. The third is a phone's photo, stored on its side; the last is empty."""
    paths = [folder / name for name in ("plain.png", "small.webp", "phone.jpg", "empty.png")]
    first, second = map(Image.fromarray, arrays)
    first.save(paths[0])
    second.resize((75, 47)).save(paths[1], lossless=True)
    exif = Image.Exif()
    exif[0x0112] = 6
    first.resize((600, 390)).rotate(90, expand=True).save(paths[2], exif=exif, quality=95)
    Image.new("RGB", (50, 120), (30, 30, 30)).save(paths[3])
    return paths


def unpadded(outputs):
    columns = (np.asarray(outputs[key]) for key in ("count", *Detections._fields))
    return [Detections(*row).select(slice(count)) for count, *row in zip(*columns, strict=True)]


def assert_matches(found, expected):
    """For each image, the same labels, with boxes within 0.5 px and scores within 1e-3."""
    for ours, theirs in zip(found, expected, strict=True):
        assert len(ours.labels) == len(theirs.labels)
        # Detections with equal scores may come in either order.
        same = (
            (np.abs(ours.boxes[:, None] - theirs.boxes).max(axis=-1) < 0.5)
            & (np.abs(ours.scores[:, None] - theirs.scores) < 1e-3)
            & (ours.labels[:, None] == theirs.labels)
        )
        assert same.any(axis=0).all() and same.any(axis=1).all()


@contextmanager
def local_server(handler):
    """The URL of an HTTP server on a free port of this machine."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()
