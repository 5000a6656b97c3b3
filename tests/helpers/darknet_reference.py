"""Runs Debian's Darknet through its C library, in a process of its own."""

import ctypes
import sys
from pathlib import Path

import numpy as np

LIBRARY = Path("/usr/lib/darknet/libdarknet.so")
SHARE = Path("/usr/share/darknet")


class Detection(ctypes.Structure):
    _fields_ = (
        ("box", ctypes.c_float * 4),
        ("classes", ctypes.c_int),
        ("scores", ctypes.POINTER(ctypes.c_float)),
        ("mask", ctypes.c_void_p),
        ("objectness", ctypes.c_float),
        ("sort_class", ctypes.c_int),
    )


class Picture(ctypes.Structure):
    _fields_ = (*((side, ctypes.c_int) for side in "whc"), ("data", ctypes.c_void_p))


def official(name):
    """A file of the package, such as cfg/yolov3.cfg."""
    from tests.helpers.support import unavailable

    if not LIBRARY.exists():
        unavailable("compares against Darknet: apt-get install darknet")
    return SHARE / name


def run_darknet(cfg, weights, image, classes, letterbox=False):
    """Every box (xyxy), objectness and class scores for an RGB image.

    It must have the network's size, unless Darknet is to `letterbox` it.
    """
    from tests.helpers.support import python

    official("")
    folder = Path(weights).parent
    np.save(folder / "image.npy", image)
    python(__file__, cfg, weights, classes, int(letterbox), cwd=folder)
    rows = np.load(folder / "found.npy")
    centre, half = rows[:, :2], rows[:, 2:4] / 2
    return np.hstack([centre - half, centre + half]), rows[:, 4], rows[:, 5:]


def main(cfg, weights, classes, letterbox):
    library = ctypes.CDLL(LIBRARY)
    library.load_network.restype = ctypes.c_void_p
    library.get_network_boxes.restype = ctypes.POINTER(Detection)
    network = ctypes.c_void_p(library.load_network(cfg.encode(), weights.encode(), 0))
    image = np.load("image.npy")
    planes = np.ascontiguousarray(image.transpose(2, 0, 1) / 255, "float32")
    count, (height, width) = ctypes.c_int(), image.shape[:2]
    data = planes.ctypes.data_as(ctypes.c_void_p)
    if int(letterbox):
        library.network_predict_image(network, Picture(width, height, 3, data))
    else:
        library.network_predict(network, data)
    thresholds = ctypes.c_float(-1e9), ctypes.c_float(0.5)
    found = library.get_network_boxes(
        network, width, height, *thresholds, None, 0, ctypes.byref(count)
    )
    np.save(
        "found.npy",
        [[*d.box, d.objectness, *d.scores[: int(classes)]] for d in found[: count.value]],
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
