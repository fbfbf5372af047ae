"""Data-parallel training, with one process for each device, and the optimizer that it needs.

On torch, Keras wraps the model in DDP once a process group exists. On TensorFlow, Keras's `fit`
fails under `MultiWorkerMirroredStrategy`, so the strategy only connects the workers, and the
optimizer averages through its collectives.
"""

import atexit
import os
from collections.abc import Callable
from functools import cache
from itertools import count
from typing import Any

import keras
import numpy as np

from yolo9000.boxes import Array
from yolo9000.errors import InputError
from yolo9000.model.backend import BACKEND, assign_slices, get_device
from yolo9000.model.muon import orthogonalise_updates

if BACKEND == "torch":
    import torch
    from torch import distributed
else:
    import tensorflow as tf

_GROUP = 9000
_INSTANCES = count(1)  # keys of collectives, which every process takes in the same order
TIMEOUT_SECONDS = 1800.0


@cache
def connect() -> Any:
    """Join the other processes. On TensorFlow this must come before any other operation.

    On torch it returns a group for values on the host, whose collectives do not wait for a GPU.
    """
    if BACKEND == "tensorflow":
        return tf.distribute.MultiWorkerMirroredStrategy()
    if not distributed.is_initialized():
        processes, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
        if processes > gpus > 0 and get_device().startswith("cuda"):
            raise InputError(
                f"Each of the {processes} processes on this machine needs its own GPU, and it has "
                f"{gpus}. Give torchrun --nproc-per-node {gpus}."
            )
        keras.distribution.initialize()
        atexit.register(distributed.destroy_process_group)
    return distributed.new_group(backend="gloo")


def all_reduce_sum(values: Any, processes: int) -> np.ndarray:
    """The sum of a vector over all processes."""
    vector = np.array(values, np.float32)
    if BACKEND == "tensorflow":
        return np.asarray(_sum_on_tensorflow(vector, processes, _get_instance_key(len(values))))
    distributed.all_reduce(torch.from_numpy(vector), group=connect())
    return vector


class FiniteGradientOptimizer(keras.optimizers.LossScaleOptimizer):
    """Wraps an optimizer, and skips every step whose gradients are not finite on some process.

    It does not scale the loss. The base class passes the learning rate and the variables through.

    Args:
        muon_dtype: If given, the updates to kernels are orthogonalised, in this precision.

    Attributes:
        step_counter: The number of steps since the last that was skipped.
        after_step: Called at the end of every step, as part of its graph.
    """

    def __init__(
        self, inner: keras.Optimizer, processes: int = 1, muon_dtype: str | None = None
    ) -> None:
        super().__init__(inner, initial_scale=1.0)
        self._muon_dtype = muon_dtype
        # The key is taken now, as the processes retrace their step at different times.
        self._processes, self._instance = processes, next(_INSTANCES)
        self.after_step: Callable[[], None] = lambda: None

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        if BACKEND == "tensorflow" and self._processes > 1:
            grads = _average_gradients(grads, self._processes, self._instance)
        is_finite, inner = self.check_finite(grads), self.inner_optimizer
        orthogonalising = orthogonalise_updates(trainable_variables, self._muon_dtype)
        if BACKEND == "torch":
            with torch.no_grad(), orthogonalising:
                self._apply_masked(grads, trainable_variables, is_finite)
        else:
            with orthogonalising:
                keras.ops.cond(
                    is_finite, lambda: inner.apply(grads, trainable_variables), lambda: None
                )
        self.step_counter.assign(keras.ops.where(is_finite, self.step_counter + 1, 0))
        self.after_step()

    def _apply_masked(self, grads: Any, variables: Any, is_finite: Array) -> None:
        """Skip a step by zeroing what moves the weights. A branch would wait for the device."""
        inner, is_skipped = self.inner_optimizer, ~is_finite
        rate = inner.learning_rate.value
        scheduled_rate = rate.clone()
        velocities = [
            momentum.value for momentum in getattr(inner, "momentums", ()) if momentum is not None
        ]
        for tensor in (rate, *velocities, *grads):
            if tensor is not None:
                tensor.masked_fill_(is_skipped, 0)
        inner.apply(grads, variables)
        rate.copy_(scheduled_rate)

    def check_finite(self, grads: Any) -> Array:
        if BACKEND == "torch":  # one fused call, instead of two for each variable
            return torch.nn.utils.get_total_norm([g for g in grads if g is not None]).isfinite()
        return tf.math.is_finite(tf.linalg.global_norm(grads))

    def scale_loss(self, loss: Array) -> Array:
        return loss


class FiniteBackup:
    """The latest finite values of 1-D variables, such as batch norm's moving statistics."""

    def __init__(self, variables: list[Any]) -> None:
        self._variables = variables
        self._backup = keras.Variable(self._concatenate_values(), trainable=False)

    def _concatenate_values(self) -> Array:
        return keras.ops.concatenate([variable.value for variable in self._variables])

    def repair_variables(self) -> None:
        """Restore each value that is not finite, and back up the others."""
        values = self._concatenate_values()
        self._backup.assign(keras.ops.where(keras.ops.isfinite(values), values, self._backup))
        assign_slices(self._variables, self._backup.value)


def _average_gradients(gradients: list[Array], processes: int, instance: int) -> list[Array]:
    dense = [tf.convert_to_tensor(gradient) for gradient in gradients]
    flat = tf.concat([tf.reshape(gradient, [-1]) for gradient in dense], 0)
    mean = _sum_on_tensorflow(flat, processes, instance) / processes
    parts = tf.split(mean, [tf.size(gradient) for gradient in dense])
    return [tf.reshape(part, tf.shape(g)) for part, g in zip(parts, dense, strict=True)]


def _sum_on_tensorflow(values: Array, processes: int, instance: int) -> Array:
    return tf.raw_ops.CollectiveReduceV2(
        input=values,
        group_size=processes,  # not the strategy's replicas, which count every GPU
        group_key=_GROUP,
        instance_key=instance,
        ordering_token=[],
        merge_op="Add",
        final_op="Id",
        timeout_seconds=TIMEOUT_SECONDS,
    )


@cache
def _get_instance_key(length: int) -> int:
    return next(_INSTANCES)
