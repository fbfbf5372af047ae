"""Training and detection on one NVIDIA GPU, on PyTorch: `gpu.py PEER_PYTHON [PART ...]`.

PEER_PYTHON is the interpreter of an environment with `ultralytics`. All parts together take under
ten minutes:

    steps    the time of a step, by default and with each alternative setting
    compile  the same under `torch.compile`, in place of CUDA graphs
    resume   a run that is stopped in each stage ends with the weights of an unbroken one
    race     the time to YOLO11n's best mAP on BCCD; then batched detection with both models
    loader   loader.py
"""

import itertools
import math
import shutil
import signal
import sys
import time
from contextlib import ExitStack, nullcontext, suppress
from unittest.mock import patch

import numpy as np

import yolo9000
from common import Targets, format_maps, get_data_directory, make_work_directory
from loader import compare_loaders, run_peer
from race import BCCD, run_race
from yolo9000.cli.runtime import prepare_backend
from yolo9000.data.batches import BatchLoader
from yolo9000.data.images import read_image

prepare_backend()

# ruff: noqa: E402
import keras
import torch

from yolo9000.model import backend, cuda
from yolo9000.model.models import SpecModel

WORK = make_work_directory("gpu")
AQUARIUM = get_data_directory() / "photos" / "aquarium"
WARM_UP_STEPS, TIMED_STEPS = 10, 20
DETECTION_IMAGE_COUNT = 1024
MODELS = {
    "nano": {"data": BCCD, "model": "nano"},
    "yolov2": {"data": BCCD, "model": "yolov2", "size": 416, "batch": 16},
    "mobilenet": {"data": AQUARIUM, "model": "mobilenet", "size": 640, "batch": 16},
    "dinov2": {"data": AQUARIUM, "model": "dinov2", "size": 448, "batch": 16},
}


class StepTimer(keras.callbacks.Callback):
    """Times the first step of a run and then a series of steps, and raises `StopIteration`."""

    def on_train_begin(self, logs=None):
        self.times = [time.perf_counter()]

    def on_train_batch_end(self, batch, logs=None):
        if len(self.times) in (1, WARM_UP_STEPS, WARM_UP_STEPS + TIMED_STEPS):
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        if len(self.times) > WARM_UP_STEPS + TIMED_STEPS:
            raise StopIteration


def repeat_first_batch(loader, step, worker_count, convert):
    batch = loader[0]
    yield from itertools.repeat(batch._replace(data=convert(batch.data)))


def compile_with_jit(model, optimizer, **options):
    keras.Model.compile(model, optimizer, **options, jit_compile=True)
    model.optimizer.build(model.trainable_variables)


def measure_step(options: dict, *patches: object) -> tuple[float, float]:
    """Seconds for the first step, and milliseconds for a later one, with all layers training.

    One batch is repeated, so that the loader takes no part.
    """
    with ExitStack() as stack, suppress(StopIteration):
        stack.enter_context(patch.object(BatchLoader, "iterate_from", repeat_first_batch))
        stack.enter_context(
            patch("yolo9000.training.time_budget.compute_frozen_fraction", lambda *_: 0)
        )
        stack.enter_context(patch("yolo9000.training.checkpoint.MIN_SECONDS_BETWEEN", math.inf))
        for patcher in patches:
            stack.enter_context(patcher)
        timer = StepTimer()
        yolo9000.fit(
            **options, epochs=1000, quiet=True, callbacks=[timer], out=make_work_directory("step")
        )
    times = timer.times
    return times[1] - times[0], 1000 * (times[-1] - times[WARM_UP_STEPS]) / TIMED_STEPS


def measure_steps(targets: Targets) -> None:
    for name, options in MODELS.items():
        first_seconds, default = measure_step(options)
        _, eager = measure_step(options, patch.object(cuda, "MAX_GRAPH_COUNT", 0))
        _, float32 = measure_step(options | {"precision": "float32"})
        _, unordered = measure_step(
            options, patch.object(backend, "enable_determinism", nullcontext)
        )
        print(
            f"{name}: first step {first_seconds:.1f} s; then {default:.1f} ms, eager {eager:.1f}, "
            f"float32 {float32:.1f}, not deterministic {unordered:.1f}",
            flush=True,
        )
        targets.check_at_most(f"{name}: the cost of determinism", default / unordered, 1.1)


def measure_compile(targets: Targets) -> None:
    first_seconds, milliseconds = measure_step(
        MODELS["nano"],
        patch.object(SpecModel, "compile", compile_with_jit),
        patch.object(cuda, "wrap_train_function", lambda *_, **__: None),
    )
    print(f"nano, torch.compile: first step {first_seconds:.0f} s; then {milliseconds:.1f} ms")


def check_resuming(targets: Targets) -> None:
    final_weights = []

    class Recorder(keras.callbacks.Callback):
        def __init__(self, stop_step=None):
            super().__init__()
            self.steps, self.stop_step = itertools.count(1), stop_step

        def on_train_batch_end(self, batch, logs=None):
            if next(self.steps) == self.stop_step:
                signal.raise_signal(signal.SIGTERM)

        def on_train_end(self, logs=None):
            final_weights.append(self.model.get_weights())

    options = MODELS["mobilenet"] | {"size": 320, "epochs": 4, "quiet": True}
    with patch("yolo9000.training.callbacks.VALIDATIONS", 1):
        yolo9000.fit(**options, out=WORK / "whole", callbacks=[Recorder()])
        expected = final_weights[-1]
        for stop_step in (9, 50, None):  # the backbone is frozen for the first fifth
            with suppress(KeyboardInterrupt):
                callbacks = [Recorder(stop_step)]
                yolo9000.fit(**options, out=WORK / "parts", resume=True, callbacks=callbacks)
    pairs = zip(expected, final_weights[-1], strict=True)
    differing_count = sum(not np.array_equal(*pair) for pair in pairs)
    targets.check_at_most("weights that differ after resuming", differing_count, 0)


def measure_detection(detector: yolo9000.Detector, images: list) -> float:
    rates = []
    for _ in range(3):
        started = time.perf_counter()
        for _ in detector.detect_each(images):
            pass
        rates.append(len(images) / (time.perf_counter() - started))
    return max(rates)


def compare_with_peer(targets: Targets) -> None:
    yolo9000_run = run_race(PEER_PYTHON, WORK / "peer", "cuda", 2, range(1), targets)
    (directory := WORK / "images").mkdir()
    samples = itertools.cycle(BCCD.split("test"))
    paths = [directory / f"{index}.jpg" for index in range(DETECTION_IMAGE_COUNT)]
    for path, sample in zip(paths, samples, strict=False):
        shutil.copy(sample.path, path)
    peer_weights = WORK / "peer" / "train" / "weights" / "last.pt"
    peer_rates = run_peer(PEER_PYTHON, "detect", peer_weights, 320, directory)
    detector = yolo9000.load(yolo9000_run)
    sources = {"files": paths, "arrays": list(map(read_image, paths))}
    for (name, images), peer in zip(sources.items(), peer_rates, strict=True):
        rate = measure_detection(detector, images)
        targets.check_at_least(
            f"detection in {name}: {rate:.0f} over {peer:.0f} images/s", rate / peer, 2
        )
    exact = yolo9000.load(yolo9000_run, precision="float32").evaluate(BCCD)
    half = detector.evaluate(BCCD)
    print(f"float32: {format_maps(exact)}; half precision: {format_maps(half)}")
    targets.check_at_most("mAP50 lost to half precision", exact.map50 - half.map50, 0.005)


PARTS = {
    "steps": measure_steps,
    "resume": check_resuming,
    "race": compare_with_peer,
    "loader": lambda targets: compare_loaders(PEER_PYTHON, targets),
    "compile": measure_compile,
}

if __name__ == "__main__":
    if not cuda.is_cuda():
        sys.exit("This benchmark needs PyTorch with an NVIDIA GPU.")
    PEER_PYTHON, all_targets = sys.argv[1], Targets()
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for part in sys.argv[2:] or PARTS:
        part_started = time.perf_counter()
        PARTS[part](all_targets)
        print(f"{part} took {time.perf_counter() - part_started:.0f} s", flush=True)
    all_targets.exit()
