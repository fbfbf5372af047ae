"""Darknet files with generated weights, written without the code under test."""

import re
import struct
from pathlib import Path

import numpy as np

from support.common import write_file

SMALL_CFG = """[net]
width=96
height=64
channels=3
[convolutional]
batch_normalize=1
filters=8
size=3
stride=2
pad=1
activation=leaky
[maxpool]
size=3
stride=2
[convolutional]
filters=16
groups=2
size=3
pad=1
activation=mish
[convolutional]
batch_normalize=1
filters=16
groups=16
size=5
pad=1
activation=swish
[dropout]
probability=.2
[shortcut]
from=-3
activation=leaky
[convolutional]
filters=8
size=3
stride=2
pad=1
[convolutional]
batch_normalize=1
filters=8
size=1
activation=relu
[convolutional]
filters=14
size=1
activation=linear
[yolo]
mask=1,2
anchors=5,5, 10,14, 30,20
classes=2
num=3
"""


def make_yolov4_cfg(activation, centre_ranges, new_coords=False, channels=3):
    """Three heads, the finest first, on a CSP block and an SPP block, as from YOLOv4 on."""

    def format_convolution(filters, size=3, stride=1):
        shape = f"filters={filters}\nsize={size}\nstride={stride}\npad=1"
        return f"[convolutional]\nbatch_normalize=1\n{shape}\nactivation={activation}\n"

    cfg = f"[net]\nwidth=96\nheight=64\nchannels={channels}\n" + format_convolution(8, stride=2) * 2
    cfg += (
        format_convolution(4, 1)
        + "[route]\nlayers=-2\n"
        + format_convolution(4)
        + "[route]\nlayers=-1,-3\n"
    )
    cfg += "[maxpool]\nstride=1\nsize=5\n[route]\nlayers=-2,-1\n"
    for head, centre_range in enumerate(centre_ranges):
        cfg += "[route]\nlayers=-3\n" * bool(head) + format_convolution(8, stride=2)
        cfg += "[convolutional]\nfilters=14\nsize=1\npad=1\n"
        cfg += f"activation={'logistic' if new_coords else 'linear'}\n"
        cfg += f"[yolo]\nmask={head},{head + 1}\nanchors=5,9, 14,10, 30,20, 44,61\nclasses=2\n"
        cfg += f"num=4\nscale_x_y={centre_range}\nnms_kind=diounms\nobjectness_smooth=1\n"
        cfg += "new_coords=1\n" * new_coords
    return cfg


def reduce_cfg_filters(cfg, divisor):
    """The same layers with fewer filters. The heads keep theirs, which are never a power of two."""
    widths = "|".join(str(2**power) for power in range(4, 11))
    return re.sub(rf"filters *= *({widths})\b", lambda m: f"filters={int(m[1]) // divisor}", cfg)


def parse_sections(cfg):
    text = re.sub(r"(?m)#.*| ", "", cfg)
    matches = re.findall(r"\[(\w+)\]([^\[]*)", text)
    return [(kind, dict(re.findall(r"(\w+)=(\S+)", body))) for kind, body in matches][1:]


def write_darknet_files(cfg, stem="oracle", version=(0, 2, 0), size=(96, 64), convolutions=None):
    """Write `stem.cfg` at this size, and `stem.weights`. Returns the cfg's new text."""
    for key, value in {"width": size[0], "height": size[1], "batch": 1, "subdivisions": 1}.items():
        cfg = re.sub(rf"(?m)^{key} *=.*", f"{key}={value}", cfg)
    write_file(f"{stem}.cfg", cfg)
    rng, channels, arrays = np.random.default_rng(0), [], []
    for kind, options in parse_sections(cfg):
        count = channels[-1] if channels else 1 if "channels=1" in cfg else 3
        if kind == "convolutional":
            fan_in = count // int(options.get("groups", 1)) * int(options["size"]) ** 2
            count = int(options["filters"])
            norm = rng.uniform([[0.8], [-0.2], [0.5]], [[1.2], [0.2], [1.5]], (3, count))
            kernel = (rng.random(count * fan_in, np.float32) - 0.5) * (12 * 1.3 / fan_in) ** 0.5
            vectors = norm if options.get("batch_normalize") == "1" else []
            arrays.append([rng.uniform(-0.2, 0.2, count), *vectors, kernel])
        elif kind == "route":
            count = sum(channels[int(n)] for n in options["layers"].split(","))
            count //= int(options.get("groups", 1))
        channels.append(count * 4 if kind == "reorg" else count)
    with Path(f"{stem}.weights").open("wb") as file:
        file.write(struct.pack("<3iQ" if version[1] >= 2 else "<4i", *version, 12345))
        for layer in arrays[:convolutions]:
            np.concatenate(layer, dtype=np.float32).tofile(file)
    return cfg
