"""`libdarknet.py LIBRARY TASK` maps oracle.cfg and oracle-input.npz to oracle-output.npy."""

import ctypes
import sys

import numpy as np

# Byte offsets of fields of darknet.h's `network` and `layer`, on 64-bit Linux.
SEEN, LAYERS, INPUT, TRUTH, TRAIN, DELTA = 8, 32, 216, 224, 248, 608
FLOATS = ctypes.POINTER(ctypes.c_float)


class Image(ctypes.Structure):
    _fields_ = (("w", ctypes.c_int), ("h", ctypes.c_int), ("c", ctypes.c_int), ("data", FLOATS))


darknet = ctypes.CDLL(sys.argv[1])
darknet.load_network.restype = ctypes.c_void_p
darknet.get_network_image_layer.restype = Image


def read_pointer(address):
    return ctypes.c_void_p.from_address(address).value


def read_floats(address, shape):
    return np.ctypeslib.as_array(ctypes.cast(read_pointer(address), FLOATS), shape)


def compute_region_delta(outputs, ground_truth, seen):
    """The deltas of a lone [region] layer, for (B, C, H, W) outputs and (B, 30, 5) labels."""
    network = darknet.load_network(b"oracle.cfg", None, 0)
    darknet.set_temp_network(ctypes.c_void_p(network), ctypes.c_float(1))
    read_floats(network + INPUT, outputs.shape)[:] = outputs
    read_floats(network + TRUTH, ground_truth.shape)[:] = ground_truth
    ctypes.c_size_t.from_address(read_pointer(network + SEEN)).value = int(seen)
    ctypes.c_int.from_address(network + TRAIN).value = 1
    darknet.forward_network(ctypes.c_void_p(network))
    return read_floats(read_pointer(network + LAYERS) + DELTA, outputs.shape)


def compute_layer_outputs(image, layers):
    """The layers' flat outputs, end to end, for a (3, H, W) image and oracle.weights."""
    network = ctypes.c_void_p(darknet.load_network(b"oracle.cfg", b"oracle.weights", 0))
    pixels = np.ascontiguousarray(image, np.float32)
    darknet.network_predict(network, pixels.ctypes.data_as(FLOATS))
    outputs = [darknet.get_network_image_layer(network, int(layer)) for layer in layers]
    return np.concatenate([np.ctypeslib.as_array(m.data, (m.c * m.h * m.w,)) for m in outputs])


def compute_tree_probabilities(conditional):
    """P(node) from P(node | parent), for the tree in 9k.tree."""
    darknet.read_tree.restype = ctypes.c_void_p
    tree, values = ctypes.c_void_p(darknet.read_tree(b"9k.tree")), conditional.astype(np.float32)
    darknet.hierarchy_predictions(values.ctypes.data_as(FLOATS), len(values), tree, 0, 1)
    return values


def letterbox(image, width, height):
    darknet.letterbox_image.restype = Image
    pixels = np.ascontiguousarray(image, np.float32)
    source = Image(*pixels.shape[::-1], pixels.ctypes.data_as(FLOATS))
    boxed = darknet.letterbox_image(source, int(width), int(height))
    return np.ctypeslib.as_array(boxed.data, (boxed.c, boxed.h, boxed.w))


np.save("oracle-output.npy", globals()[sys.argv[2]](**np.load("oracle-input.npz")))
