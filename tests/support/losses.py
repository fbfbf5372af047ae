"""Running the loss on chosen outputs, and taking gradients on either backend."""

import keras
import numpy as np
from keras import ops

from yolo9000.model import DetectionHead, DetectionLoss
from yolo9000.model.head import Predictions
from yolo9000.model.loss import TERMS


def compute_gradients(function, *arrays):
    """The gradient of a scalar function with respect to each array."""
    tensors = [ops.convert_to_tensor(np.asarray(array, np.float32)) for array in arrays]
    if keras.backend.backend() == "torch":
        import torch

        gradients = torch.autograd.grad(function(*(t.requires_grad_() for t in tensors)), tensors)
    else:
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(tensors)
            value = function(*tensors)
        gradients = map(tf.convert_to_tensor, tape.gradient(value, tensors))
    return [ops.convert_to_numpy(gradient) for gradient in gradients]


def build_identity_head(anchors, classes):
    """A head whose outputs are its input, read as Darknet's (anchor, 5 + class) channels."""
    channels = anchors * (5 + classes)
    head = DetectionHead(anchors, classes)
    head.build((None, None, None, channels))
    identity = np.eye(channels).reshape(anchors, 5 + classes, channels)
    head.box_kernel.assign(identity[:, :5].reshape(-1, channels).T)
    head.box_bias.assign(np.zeros(anchors * 5))
    head.class_kernel.assign(identity[:, 5:].transpose(1, 0, 2))
    return head


class LossProbe:
    """The loss as a function of raw outputs, (B, rows, columns, anchors, 5 + classes) per scale."""

    def __init__(self, encoder, settings, views, warm_up=False):
        self.grid, self.loss = encoder.grid, DetectionLoss(settings)
        self.targets = keras.tree.map_structure(ops.convert_to_tensor, encoder(views, warm_up))
        self.heads = [
            build_identity_head(len(s.anchors), len(encoder.tree)) for s in self.grid.scales
        ]

    def _run_loss(self, *outputs):
        maps = [ops.reshape(output, (*output.shape[:3], -1)) for output in outputs]
        raw, features = zip(*(h(m) for h, m in zip(self.heads, maps, strict=True)), strict=True)
        predictions = Predictions(ops.concatenate(raw, axis=1), features, self.heads, self.grid)
        return self.loss(predictions, self.targets)

    def compute_terms(self, *outputs):
        terms = self._run_loss(*(ops.convert_to_tensor(output, "float32") for output in outputs))
        return {name: float(ops.stop_gradient(value)) for name, value in terms.items()}

    def compute_gradients(self, *outputs):
        def sum_terms(*tensors):
            terms = self._run_loss(*tensors)
            return sum(terms[name] for name in TERMS)

        return compute_gradients(sum_terms, *outputs)
