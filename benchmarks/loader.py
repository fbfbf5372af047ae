"""The training loader alone, against Ultralytics': `loader.py PEER_PYTHON`. It needs Linux.

Both load `photos/aquarium` at 640 px in batches of 16, with their targets, and every image is a
mosaic. Each side runs on as many cores as it has workers, which its main process shares.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

import yolo9000
from common import Targets, get_data_directory, make_work_directory
from yolo9000.training.datasets import read_training_data
from yolo9000.training.plan import make_batches, make_plan
from yolo9000.training.settings import Settings

BATCH_SIZE, SECONDS = 16, 5
CORES = sorted(os.sched_getaffinity(0))


def run_peer(peer_python: str, *arguments: object) -> list[float]:
    script = Path(__file__).parent / "peers" / "ultralytics_speed.py"
    command = [peer_python, script, *map(str, arguments)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [float(word) for word in output.splitlines()[-1].split()]


@contextmanager
def limit_cores(core_count: int) -> Iterator[None]:
    os.sched_setaffinity(0, CORES[:core_count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, CORES)


def measure_loader(data: Path, worker_count: int, is_cached: bool) -> float:
    options = {"model": "mobilenet", "size": 640, "image_memory": 1000 if is_cached else 0.001}
    settings = Settings.from_options(data=data, batch=BATCH_SIZE, **options)
    plan = make_plan(settings, read_training_data(settings.sources))
    recipe = replace(plan.recipe, augment=replace(plan.recipe.augment, mosaic=1.0))
    loader = make_batches(replace(plan, recipe=recipe))
    # Each worker has its own cache, and must see nearly every image before the clock starts.
    warm_up_steps = worker_count * (4 * plan.sampler.steps_per_epoch if is_cached else 2)
    with closing(loader.iterate_from(0, worker_count)) as batches:
        for _ in islice(batches, warm_up_steps):
            pass
        started, image_count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < SECONDS:
            image_count += len(next(batches).data[0])
    return image_count / elapsed


def compare_loaders(peer_python: str, targets: Targets) -> None:
    data = make_work_directory("loader") / "data"
    yolo9000.Dataset.load(get_data_directory() / "photos" / "aquarium").save(data, "yolo")
    rates = {}
    for cache in ("cached", "uncached"):
        with limit_cores(1):
            (peer,) = run_peer(peer_python, "load", data / "data.yaml", 1, cache)
            rates[cache] = measure_loader(data, 1, cache == "cached")
        name = f"one core, {cache}: {rates[cache]:.0f} over {peer:.0f} images/s"
        targets.check_at_least(name, rates[cache] / peer, 2)
    for count in (count for count in (2, 4, 8) if count <= len(CORES)):
        with limit_cores(count):
            rate = measure_loader(data, count, is_cached=False)
        name = f"{count} workers, {rate:.0f} images/s, as a fraction of linear"
        targets.check_at_least(name, rate / count / rates["uncached"], 0.85)


if __name__ == "__main__":
    compare_loaders(sys.argv[1], all_targets := Targets())
    all_targets.exit()
