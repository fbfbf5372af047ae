"""`yolov2` at 416 px on torch, against the same network in stock Keras layers. About 3 minutes.

Both sides use our loss, optimizer and batches, and each runs in a fresh process.
"""

import sys
import time
from contextlib import nullcontext
from statistics import median

from common import Targets, run_python

BATCH, STEPS, ROUNDS = 8, 2, 3


def build_stock_block(filters, size=3, stride=1, name=None):
    from keras import layers

    def apply_block(maps):
        maps = layers.Conv2D(filters, size, stride, padding="same", use_bias=False)(maps)
        return layers.LeakyReLU(0.1)(layers.BatchNormalization(epsilon=1e-5)(maps))

    return apply_block


def measure_throughput(side: str) -> float:
    from yolo9000.cli.runtime import configure_allocator
    from yolo9000.model import DetectionLoss, backend, networks
    from yolo9000.model.models import use_bfloat16
    from yolo9000.training.datasets import read_training_data
    from yolo9000.training.plan import make_batches, make_plan
    from yolo9000.training.settings import Settings
    from yolo9000.training.trainer import build_model, build_optimizer

    settings = Settings.from_options(data="bccd", model="yolov2", size=416, batch=BATCH)
    plan = make_plan(settings, read_training_data(settings.sources))
    batches = make_batches(plan)
    batches.get_view_size = lambda step: (416, 416)
    is_fused = side == "ours"
    if not is_fused:
        networks.ConvBlock = build_stock_block
        backend.set_kernel_memory_format = lambda variables: None
    model = build_model(plan)
    if is_fused and backend.has_fast_bfloat16():
        use_bfloat16(model.network)
    model.compile(
        build_optimizer("adamw", 1e-4), DetectionLoss(image_labels=False, partly_labelled=False)
    )
    times = []
    with configure_allocator() if is_fused else nullcontext():
        for step in range(STEPS + 1):
            started = time.perf_counter()
            model.train_on_batch(*batches[step].data)
            times.append(time.perf_counter() - started)
    return BATCH / median(times[1:])


if len(sys.argv) > 1:
    print(measure_throughput(sys.argv[1]))
else:
    from yolo9000.model.backend import has_fast_bfloat16

    ratios = []
    for _ in range(ROUNDS):
        stock, fused = (run_python(__file__, side) for side in ("stock", "ours"))
        ratios.append(float(fused["output"]) / float(stock["output"]))
        for name, run in (("stock", stock), ("ours", fused)):
            print(
                f"{name}: {float(run['output']):.2f} images/s, {run['peak_gb']:.1f} GB", flush=True
            )
    targets = Targets()
    targets.check_at_least(
        "speed over stock layers", median(ratios), 2 if has_fast_bfloat16() else 1.25
    )
    targets.exit()
