"""The code that differs between PyTorch and TensorFlow: fused kernels, devices, data and export.

Tests check the fused kernels against stock Keras layers. `distributed.py` has the code for several
processes.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import keras
import numpy as np
from keras import ops

from yolo9000.boxes import Array
from yolo9000.errors import InputError

Endpoints = Mapping[str, tuple[Callable[[Array], Any], keras.InputSpec]]
"""Functions that call a model, by name, each with the spec of its input."""

BACKEND = keras.backend.backend()
if BACKEND == "torch":
    import torch
    from torch.nn import functional

    class _LeakyRelu(torch.autograd.Function):
        """torch's own backward pass for leaky ReLU takes ten times as long on a CPU."""

        @staticmethod
        def forward(context: Any, maps: Array, slope: float) -> Array:
            activated = functional.leaky_relu(maps, slope)
            context.save_for_backward(activated)
            context.slope = slope
            return activated

        @staticmethod
        def backward(context: Any, gradient: Array) -> tuple[Array, None]:
            positive = torch.ops.aten.threshold_backward(gradient, *context.saved_tensors, 0)
            return positive.lerp_(gradient, context.slope), None

    class _WideDepthwise(torch.autograd.Function):
        """A depthwise convolution of (B, C, H, W), whose kernel's gradient is taken in strips.

        On a CPU, oneDNN has fast code for that gradient only up to three columns. Beyond that it
        takes twice as long in float32, and ten times as long in bfloat16.
        """

        @staticmethod
        def forward(context: Any, maps: Array, kernel: Array, stride: int, padding: int) -> Array:
            context.save_for_backward(maps, kernel)
            context.stride, context.padding = stride, padding
            return functional.conv2d(maps, kernel, None, stride, padding, 1, len(kernel))

        @staticmethod
        def backward(context: Any, gradient: Array) -> tuple[Array, Array, None, None]:
            (maps, kernel), stride, padding = context.saved_tensors, context.stride, context.padding
            channels, _, size, _ = kernel.shape
            padded, strips = functional.pad(maps, (padding, padding)), []
            for start in range(0, size, 3):
                width = min(3, size - start)
                columns = padded.narrow(3, start, (gradient.shape[3] - 1) * stride + width)
                shape, geometry = (channels, 1, size, width), (stride, (padding, 0), 1, channels)
                strips.append(torch.nn.grad.conv2d_weight(columns, shape, gradient, *geometry))
            of_maps, *_ = torch.ops.aten.convolution_backward(
                gradient, maps, kernel, None, [stride], [padding], [1], False, [0], channels,
                [True, False, False],
            )  # fmt: skip
            return of_maps, torch.cat(strips, 3), None, None

else:
    import tensorflow as tf


def convolve(images: Array, kernel: Array, stride: int, padding: int, groups: int) -> Array:
    """Convolve (B, H, W, in) with a (k, k, in / groups, out) kernel, padding all sides equally."""
    size = kernel.shape[0]
    if BACKEND == "torch" and (size > 1 or groups > 1):
        maps, filters = images.permute(0, 3, 1, 2), kernel.permute(3, 2, 0, 1)
        if size > 3 and kernel.shape[2:] == (1, groups) and maps.is_cpu and filters.requires_grad:
            maps = _WideDepthwise.apply(maps, filters, stride, padding)
        else:
            maps = functional.conv2d(maps, filters, None, stride, padding, 1, groups)
        return maps.permute(0, 2, 3, 1)
    # With a stride, Keras's "same" pads only the bottom and the right.
    mode = "same" if stride == 1 and 2 * padding + 1 == size else "valid"
    if mode == "valid" and padding:
        images = ops.pad(images, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    if groups == 1:
        return ops.conv(images, kernel, stride, mode)
    if kernel.shape[2] == 1:
        return ops.depthwise_conv(
            images, ops.reshape(kernel, (size, size, groups, -1)), stride, mode
        )
    # On a CPU, TensorFlow has grouped convolutions only through XLA.
    pairs = zip(ops.split(images, groups, -1), ops.split(kernel, groups, -1), strict=True)
    return ops.concatenate([ops.conv(*pair, stride, mode) for pair in pairs], axis=-1)


def apply_batch_norm(
    maps: Array, weights: list[Any], training: bool, momentum: float, epsilon: float
) -> Array:
    """Fused batch norm. `weights` are gamma, beta, the moving mean and the moving variance.

    Keras's own layer takes seven times as long on torch, and keeps twice the activations.
    """
    gamma, beta, mean, variance = (weight.value for weight in weights)
    if BACKEND == "torch":
        normalised = functional.batch_norm(
            maps.permute(0, 3, 1, 2), mean, variance, gamma, beta, training, 1 - momentum, epsilon
        )
        return normalised.permute(0, 2, 3, 1)
    normalised, new_mean, new_variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=maps, scale=gamma, offset=beta, mean=mean, variance=variance, epsilon=epsilon,
        is_training=training, exponential_avg_factor=1 - momentum,
    )  # fmt: skip
    if training:
        mean.assign(new_mean)
        variance.assign(new_variance)
    return normalised


def leaky_relu(maps: Array, slope: float) -> Array:
    return _LeakyRelu.apply(maps, slope) if BACKEND == "torch" else tf.nn.leaky_relu(maps, slope)


def mish(maps: Array) -> Array:
    if BACKEND == "torch":
        return functional.mish(maps)
    # Written with tanh, oneDNN fuses it with a batch norm into a kernel that does not exist.
    return maps * (2 * tf.sigmoid(2 * tf.nn.softplus(maps)) - 1)


def compute_attention(queries: Array, keys: Array, values: Array, biases: Array = None) -> Array:
    """Attention on (B, heads, tokens, width), with (queries, keys) biases on its logits."""
    if BACKEND == "torch":
        return functional.scaled_dot_product_attention(queries, keys, values, biases)
    logits = tf.matmul(queries * queries.shape[-1] ** -0.5, keys, transpose_b=True)
    return tf.matmul(tf.nn.softmax(logits if biases is None else logits + biases), values)


def reduce_groups(values: Array, groups: Array, reduction: Literal["max", "sum"]) -> Array:
    """For (rows, S) values in (S,) groups numbered below S, the reduction over each one's group."""
    if BACKEND == "torch":  # Keras's segment operations read their sizes back from the device
        indices = groups.long().expand_as(values)
        if reduction == "sum":
            reduced = torch.zeros_like(values).scatter_add(1, indices, values)
        else:
            reduced = values.scatter_reduce(1, indices, values, "amax", include_self=False)
        return reduced.gather(1, indices)
    reduce = ops.segment_sum if reduction == "sum" else ops.segment_max
    reduced = reduce(ops.transpose(values), groups, ops.shape(groups)[0])
    return ops.transpose(ops.take(reduced, groups, axis=0))


def limit_length(first: Any, second: int) -> Any:
    """The smaller of an axis length and a number. On torch it stays a Python integer."""
    return min(first, second) if isinstance(first, int) else ops.minimum(first, second)


def assign_slices(variables: list[Any], vector: Array) -> None:
    """Assign consecutive slices of a vector to 1-D variables."""
    lengths = [variable.shape[0] for variable in variables]
    if BACKEND == "torch":
        torch._foreach_copy_([variable.value for variable in variables], vector.split(lengths))
    else:
        for variable, values in zip(variables, tf.split(vector, lengths), strict=True):
            variable.assign(values)


def set_kernel_memory_format(variables: Iterable[Any]) -> None:
    """Keep kernels in the memory order that torch convolves in, so no call has to copy them.

    Shapes and values stay Keras's; only the strides change.
    """
    if BACKEND == "torch":
        for variable in variables:
            if len(variable.shape) == 4 and variable.shape[0] > 1:
                tensor = variable.value
                tensor.data = tensor.data.permute(3, 0, 1, 2).contiguous().permute(1, 2, 3, 0)


@contextmanager
def enable_determinism() -> Iterator[None]:
    """Keep sums in one order and precision, or else a resumed run drifts from an unbroken one."""
    with ExitStack() as restoring:
        restoring.enter_context(disable_tf32())
        if BACKEND == "tensorflow":  # it would reorder sums in each trace
            name, optimizer = "arithmetic_optimization", tf.config.optimizer
            before = optimizer.get_experimental_options().get(name, True)
            restoring.callback(optimizer.set_experimental_options, {name: before})
            optimizer.set_experimental_options({name: False})
        elif has_gpu() and not torch.are_deterministic_algorithms_enabled():
            restoring.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True, warn_only=True)
            # That would also fill every new tensor with NaN, which only helps to find bugs.
            settings, name = torch.utils.deterministic, "fill_uninitialized_memory"
            restoring.callback(setattr, settings, name, getattr(settings, name))
            setattr(settings, name, False)
        yield


def seed_dropout(seed: int, step: int) -> None:
    """On torch, Keras's dropout draws from the global generator, which no checkpoint stores."""
    if BACKEND == "torch":
        for generator in (torch.default_generator, *torch.cuda.default_generators):
            generator.manual_seed(hash((seed, step)))


@contextmanager
def limit_torch_threads() -> Iterator[None]:
    """Limit torch to half the cores. On busy cores its threads would spin while they wait."""
    if BACKEND != "torch":
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(max(1, before // 2))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def prepare_forked_process() -> None:
    """OpenMP's and TensorFlow's threads do not survive a fork. torch itself rejects CUDA there."""
    if BACKEND != "torch":
        raise InputError(
            "TensorFlow cannot run a Keras model that was created before a fork. "
            "Save it and use `yolo9000.load`, or start processes with the method `spawn`."
        )
    torch.set_num_threads(1)


def get_device() -> str:
    """Where Keras now puts tensors, as "cpu", "cuda:0", "mps:0" or, on TensorFlow, "gpu:0"."""
    tensor_device = (ops.zeros(1) + 1).device
    if BACKEND == "torch":
        return str(tensor_device)
    spec = tf.DeviceSpec.from_string(tensor_device)
    return "cpu" if spec.device_type == "CPU" else f"{spec.device_type.lower()}:{spec.device_index}"


def has_gpu() -> bool:
    """Whether a GPU is in use. The user may have chosen the CPU on a machine that has one."""
    return get_device() != "cpu"


def has_fast_bfloat16() -> bool:
    """Whether the device in use has native bfloat16. Emulating it is slower than float32."""
    kind, _, index = get_device().partition(":")
    if kind == "cuda":
        with torch.cuda.device(int(index)):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if kind == "gpu":
        gpu = tf.config.get_visible_devices("GPU")[int(index)]
        details = tf.config.experimental.get_device_details(gpu)
        return bool(details.get("compute_capability", (0, 0)) >= (8, 0))
    if kind != "cpu":
        return False
    cpu = Path("/proc/cpuinfo")
    return cpu.exists() and not {"avx512_bf16", "amx_bf16"}.isdisjoint(cpu.read_text().split())


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Switch off TF32, in which NVIDIA's GPUs keep only 10 of a float32's 23 mantissa bits."""
    with ExitStack() as restoring:
        if BACKEND == "torch":
            for kind in (torch.backends.cudnn.conv, torch.backends.cuda.matmul):
                restoring.callback(setattr, kind, "fp32_precision", kind.fp32_precision)
                kind.fp32_precision = "ieee"
        else:
            config = tf.config.experimental
            allow = config.enable_tensor_float_32_execution
            restoring.callback(allow, config.tensor_float_32_execution_enabled())
            allow(False)
        yield


def create_inference_function(model: keras.Model) -> Callable[[Array], Any]:
    """A low-overhead call of a model on (B, H, W, 3) uint8, or of a neck on feature maps."""
    if BACKEND == "torch":
        return torch.no_grad()(model)
    maps = [tf.TensorSpec(tensor.shape) for tensor in model.network.inputs]
    signature = [tf.TensorSpec((None, None, None, 3), "uint8") if model.takes_images else maps]
    return tf.function(model.call, input_signature=signature, autograph=False)


def as_array(tensor: Array) -> np.ndarray:
    """A tensor as a NumPy array. Unlike `convert_to_numpy`, it shares the memory if it can."""
    return tensor.detach().cpu().numpy() if BACKEND == "torch" else np.asarray(tensor)


def as_training_data(batches: Iterator[Any], example: Any) -> Any:
    """Wrap an iterator of batches so that `fit` takes them even if their shapes vary.

    `example` is any one batch, which gives the structure and the dtypes.
    """
    if BACKEND == "torch":
        return (batch for batch in batches)  # `fit` takes a generator, but no other iterator
    # Given a generator, Keras would fix every axis that the first two batches happen to share.
    # `Dataset.from_generator` would undo the allocator settings, and print errors at exit.
    arrays, inputs = keras.tree.flatten(example), len(keras.tree.flatten(example[0]))

    def draw(_: Array) -> Any:
        types = [array.dtype for array in arrays]
        tensors = tf.numpy_function(lambda: keras.tree.flatten(next(batches)), [], types)
        for number, (tensor, array) in enumerate(zip(tensors, arrays, strict=True)):
            shape = (None, None, None, array.shape[-1])
            tensor.set_shape(shape if number < inputs else [None] * array.ndim)
        return keras.tree.pack_sequence_as(example, tensors)

    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False  # they are prefetched already
    draws = tf.autograph.experimental.do_not_convert(draw)
    return tf.data.Dataset.from_tensors(0).repeat().map(draws).with_options(options)


def trace_train_function_once(model: keras.Model) -> None:
    """On TensorFlow, trace a compiled model's step for the free shapes of `as_training_data`.

    Keras would trace it for the first batch's shapes, and again for the second's.
    """
    if BACKEND == "tensorflow":
        model.make_train_function()
        step = model.train_function
        model.train_function = tf.function(lambda data: step([data.get_next()]), autograph=False)


def export_saved_model(model: keras.Model, directory: Path, endpoints: Endpoints) -> None:
    """Write a TensorFlow SavedModel that has these endpoints."""
    archive = keras.export.ExportArchive()
    archive.track(model)
    for name, (function, images) in endpoints.items():
        archive.add_endpoint(name, tf.autograph.experimental.do_not_convert(function), [images])
    archive.write_out(str(directory), verbose=False)


def as_litert(saved_model: Path, endpoints: Iterable[str]) -> bytes:
    """Convert a SavedModel to LiteRT, with only built-in operators and one copy of the weights."""
    converter = tf.lite.TFLiteConverter.from_saved_model(str(saved_model), list(endpoints))
    return bytes(converter.convert())


def export_onnx(
    model: keras.Model, path: Path, size: tuple[int, int], dtype: str, opset: int
) -> None:
    """Keras's own export, for any layer, but only one image of a fixed (width, height)."""
    shape = (1, size[1], size[0], 3)
    model(np.zeros(shape, dtype))
    signature = [keras.InputSpec(dtype, shape, name="images")]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Constant folding")  # the engines fold constants
        model.export(path, "onnx", verbose=False, input_signature=signature, opset_version=opset)
