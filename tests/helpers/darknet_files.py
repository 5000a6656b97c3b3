"""Small cfg texts, and weights files of random numbers for them."""

import math

import numpy as np

from kdet.weights.darknet_binary import layout
from kdet.weights.darknet_cfg import read_cfg
from tests.helpers.datasets import write

NET = "[net]\nwidth=64\nheight=32\n"
CONV = "[convolutional]\nbatch_normalize=1\nfilters=8\nsize=3\nstride={}\npad=1\nactivation={}\n"
HEAD = "[conv]\nfilters=14\nactivation=linear\n[yolo]\nclasses=2\nnum=2\nanchors=9,9, 20,14\n"
SMALL = NET + CONV.format(2, "leaky") + HEAD


def random_files(folder, text, header=(0, 2, 0, 0, 0)):
    """A cfg, and random weights under which the picture still matters at the last layer."""
    write(folder / "a.cfg", text)
    cfg, rng = read_cfg(folder / "a.cfg"), np.random.default_rng(0)
    with (folder / "a.weights").open("wb") as file:
        np.int32(header).tofile(file)
        for array in layout(cfg.sections, cfg.size):
            values = rng.random(array.shape, "float32") - 0.5
            if array.variable == "kernel":
                inputs = math.prod(array.shape[-3:] if len(array.shape) > 2 else array.shape[1:])
                residual = cfg.sections[array.section + 1]["type"] == "shortcut"
                values *= (1 if residual else 4.7) / inputs**0.5
            else:
                values = values / 3 + (array.variable in ("gamma", "moving_variance"))
            values.tofile(file)
    return folder / "a.cfg", folder / "a.weights"
