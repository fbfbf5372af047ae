"""The plan of a run, which holds only what is settled before the first step, and its batches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from yolo9000.backend_choice import choose_backend
from yolo9000.data import statistics
from yolo9000.data.assignment import ImageLabelAssigner
from yolo9000.data.augment import Augmentation
from yolo9000.data.batches import (
    BatchLoader,
    BatchSource,
    ImageCache,
    Sampler,
    WeightedSampleSequence,
)
from yolo9000.data.grid import Grid, assign_anchors_to_strides, fit_anchors
from yolo9000.data.head_configs import EdgeVoting
from yolo9000.data.images import Size
from yolo9000.data.sample import Samples
from yolo9000.data.selection import compute_repeat_factors
from yolo9000.data.spec import ModelSpec
from yolo9000.data.targets import ClassifierEncoder, TargetEncoder
from yolo9000.errors import InputError
from yolo9000.inference.engines import is_gpu_available
from yolo9000.parallel import CORE_COUNT
from yolo9000.training import time_budget
from yolo9000.training.datasets import TrainingData, sample_for_statistics
from yolo9000.training.initialization import ModelInitializer, choose_initializer
from yolo9000.training.recipes import (
    Recipe,
    compute_training_scales,
    get_scale_for_step,
    resolve_recipe,
)
from yolo9000.training.settings import (
    MAX_WORKERS,
    LengthSettings,
    MemorySettings,
    NetworkSettings,
    SamplingSettings,
    Settings,
)
from yolo9000.training.stages import Stage, build_stages

DETECTOR_BATCH, JOINT_BATCH = 8, 16
MIN_BATCH_PART = 4  # images that one process takes at a time; batch norm needs a few
GPU_BATCH_PIXELS = 16 * 416 * 416  # estimated to keep Darknet-19's activations under 4 GB
MAX_GPU_FACTOR = 4
MIN_GPU_STEPS = 8  # in an epoch
MIN_DEFAULT_STEPS = 1500  # a tiny dataset would otherwise get only a few steps
MIN_JOINT_STEPS = 1500  # image-level labels are learned only after their objects are found
CACHED_LABEL_RATIOS = (0.25, 4.0)
MAX_EDGE_STRIDE = 16


@dataclass(frozen=True)
class Plan:
    """Nothing here changes during the run.

    Attributes:
        sampler: Which images each step draws.
        view_sizes: The sizes of the training views: one, or several for multi-scale training.
        class_weights: (len(tree),) factors on the loss of each label's objects.
        steps, seconds: The run ends at whichever of these is set and is reached first.
        min_steps: The number of steps that it takes even if that exceeds `seconds`.
        length: The length as the user gave it.
        stages: What is trained in each part of the run, in order.
        on_cuda: Whether steps run as CUDA graphs, and a frozen backbone runs on every batch.
        worker_count: The number of processes that load batches. With 0, a thread does.
    """

    data: TrainingData
    initializer: ModelInitializer
    recipe: Recipe
    spec: ModelSpec
    sampler: Sampler
    view_sizes: tuple[Size, ...]
    label_rule: ImageLabelAssigner
    class_weights: np.ndarray
    layers: str
    accumulate: int
    steps: int | None
    seconds: float | None
    min_steps: int
    length: LengthSettings
    stages: tuple[Stage, ...]
    on_cuda: bool
    worker_count: int
    memory: MemorySettings

    @property
    def images_per_update(self) -> int:
        return self.sampler.batch_size * self.accumulate * self.sampler.processes


def make_plan(
    settings: Settings,
    data: TrainingData,
    rank: int = 0,
    processes: int = 1,
    initializer: ModelInitializer | None = None,
) -> Plan:
    network, length, sampling = settings.network, settings.length, settings.sampling
    initializer = initializer or choose_initializer(network, bool(data.boxed))
    recipe = resolve_recipe(settings.learning, initializer.has_neck, bool(network.anchors))
    seconds = time_budget.compute_time_limit(length, recipe, data)
    spec = _build_spec(network, recipe, data, initializer, seconds)
    if settings.sources.classes or settings.sources.under or settings.sources.top:
        spec = replace(spec, selected=bool(data.boxed))
    # Images without a box count too: in a thermal set, they are the cold ones.
    samples = sample_for_statistics(data.boxed) + sample_for_statistics(data.image_labelled)
    spec = replace(spec, intensity_range=statistics.choose_intensity_range(samples))
    size = spec.input_size

    frozen_until, has_gpu = 0.0, is_gpu_available()
    if not recipe.multi_scale:  # cached features have one input size
        frozen_until = time_budget.compute_frozen_fraction(
            initializer.preset, network.layers, data, size, seconds, length.epochs
        )
    if frozen_until:
        data = time_budget.limit_validation_size(data, initializer.preset, size, seconds)
        if data.boxed and data.image_labelled and not settings.learning.label_ratio:
            # Each view costs a pass through the backbone, so draw all images about equally often.
            ratio = np.clip(len(data.image_labelled) / len(data.boxed), *CACHED_LABEL_RATIOS)
            recipe = replace(recipe, label_ratio=float(ratio))

    view_sizes = _choose_view_sizes(recipe, data, spec)
    batch = _choose_default_batch_size(recipe, data, _compute_stored_size(view_sizes, size))
    sampler = _build_sampler(sampling, data, batch, recipe.label_ratio, rank, processes)
    is_joint = bool(data.boxed and data.image_labelled)
    has_default_length = bool(seconds) and not length.minutes
    return Plan(
        data=data,
        initializer=initializer,
        recipe=recipe,
        spec=spec,
        sampler=sampler,
        view_sizes=view_sizes,
        label_rule=ImageLabelAssigner.from_box_labels(
            data.boxed_labels, data.tree, recipe.label_rule
        ),
        class_weights=_compute_class_weights(data, recipe.balance, settings.learning.class_weights),
        layers=network.layers,
        accumulate=sampling.accumulate,
        steps=_compute_step_count(
            length, recipe.epochs, sampler.steps_per_epoch, sampling.accumulate
        ),
        seconds=seconds,
        min_steps=MIN_JOINT_STEPS if is_joint and has_default_length and not frozen_until else 0,
        length=length,
        stages=build_stages(initializer, recipe, network.layers, frozen_until, bool(data.boxed)),
        on_cuda=has_gpu and choose_backend() == "torch",
        worker_count=_choose_worker_count(settings.memory.workers, has_gpu, processes),
        memory=settings.memory,
    )


def _build_spec(
    network: NetworkSettings,
    recipe: Recipe,
    data: TrainingData,
    initializer: ModelInitializer,
    seconds: float | None,
) -> ModelSpec:
    """The input size and the anchors, measured on the data unless they are given or loaded."""
    preset, boxed = initializer.preset, data.boxed_for_statistics
    if not data.boxed:
        size = statistics.choose_classifier_size(
            sample_for_statistics(data.image_labelled), preset.classifier_side
        )
        return ModelSpec(
            data.tree, Grid(()), network.input_size or size, recipe.resize, task="classification"
        )
    size = network.input_size or (
        time_budget.choose_budgeted_input_size(preset, data, seconds)
        if initializer.has_neck
        else statistics.choose_input_size(boxed, preset, bool(data.image_labelled))
    )
    grid, large_object = initializer.grid, None
    box_sizes = statistics.compute_input_box_sizes(boxed, size, recipe.resize)
    if recipe.is_anchor_free:
        grid = Grid.anchor_free(preset.strides)
        large_object = tuple(np.percentile(box_sizes, 90, axis=0).round().astype(int).tolist())
    elif grid is None:
        count = network.anchors or preset.anchors
        anchors = fit_anchors(box_sizes, statistics.compute_class_balanced_weights(boxed), count)
        grid = Grid(assign_anchors_to_strides(anchors, preset.strides), recipe.centre_range)
    refines_edges = recipe.refines_edges and grid.scales[0].stride <= MAX_EDGE_STRIDE
    return ModelSpec(
        data.tree,
        grid,
        size,
        recipe.resize,
        recipe.nms,
        data.boxed_labels,
        image_size=statistics.compute_median_image_size(boxed),
        large_object=large_object,
        image_labels=tuple(data.image_labelled.find_used_labels()),
        roi_heads=(EdgeVoting(),) if refines_edges else (),
    )


def _choose_view_sizes(recipe: Recipe, data: TrainingData, spec: ModelSpec) -> tuple[Size, ...]:
    size = spec.input_size
    if not data.boxed or not recipe.crops_views:
        return (size,)
    if recipe.multi_scale:
        return tuple(compute_training_scales(size))
    box_sizes = statistics.compute_input_box_sizes(data.boxed_for_statistics, size, spec.resize)
    return (statistics.choose_window(box_sizes, size),)


def _compute_stored_size(view_sizes: Sequence[Size], input_size: Size) -> Size:
    """The size at which decoded images are kept, which for multi-scale training is the largest."""
    return view_sizes[-1] if len(view_sizes) > 1 else input_size


def _choose_default_batch_size(recipe: Recipe, data: TrainingData, size: Size) -> int:
    batch = JOINT_BATCH if data.image_labelled else DETECTOR_BATCH
    if not data.boxed:
        batch = recipe.classifier_batch
    images = len(data.boxed) + len(data.image_labelled)
    return choose_gpu_batch_size(batch, size, images) if is_gpu_available() else batch


def choose_gpu_batch_size(cpu_batch: int, size: Size, images: int) -> int:
    """A multiple of the CPU's batch size. With small batches, a GPU mostly waits for Python."""
    most = min(GPU_BATCH_PIXELS // (size[0] * size[1]), images // MIN_GPU_STEPS)
    return cpu_batch * int(np.clip(most // cpu_batch, 1, MAX_GPU_FACTOR))


def _choose_worker_count(requested: int | None, has_gpu: bool, process_count: int) -> int:
    """On a CPU the network needs the cores. With a GPU, two are left for the training process."""
    if requested is not None:
        return requested
    return int(np.clip(CORE_COUNT // process_count - 2, 1, MAX_WORKERS)) if has_gpu else 0


def _build_sampler(
    settings: SamplingSettings,
    data: TrainingData,
    default_batch: int,
    label_ratio: float,
    rank: int,
    processes: int,
) -> Sampler:
    parts = settings.accumulate * processes
    if settings.batch and settings.batch % parts:
        raise InputError(
            f"A batch of {settings.batch} does not divide into {parts} parts, for {processes} "
            f"processes and accumulate {settings.accumulate}. Give a multiple of {parts}."
        )
    size = (
        settings.batch // parts if settings.batch else max(MIN_BATCH_PART, default_batch // parts)
    )

    def build_sequence(
        sources: list[Samples], weights: Sequence[float] | None, stream: int
    ) -> WeightedSampleSequence:
        power = settings.oversample
        repeats = [compute_repeat_factors(source, power) for source in sources] if power else None
        return WeightedSampleSequence(sources, weights, [settings.seed, stream], repeats)

    boxed = build_sequence(data.boxed_sources, settings.data_weights, 0)
    image_labelled = build_sequence(data.image_labelled_sources, settings.classify_weights, 1)
    return Sampler(boxed, image_labelled, size, label_ratio, settings.seed, rank, processes)


def _compute_step_count(
    length: LengthSettings, default_epochs: int, steps_per_epoch: int, accumulate: int
) -> int | None:
    if length.minutes:
        return None
    steps = max(MIN_DEFAULT_STEPS, default_epochs * steps_per_epoch)
    if length.epochs:
        steps = length.epochs * steps_per_epoch
    return steps + -steps % accumulate  # so that the last accumulated gradients are applied


def _compute_class_weights(
    data: TrainingData, balance: float, given: Mapping[str, float]
) -> np.ndarray:
    """A weight for each node. A weight that the user gives also applies to its descendants."""
    tree = data.tree
    labels = data.boxed.boxes.labels
    counts = np.bincount(labels[labels >= 0], minlength=len(tree))
    rarity = np.maximum(counts, 1.0) ** -balance
    weights = np.where(counts > 0, rarity / np.average(rarity, weights=counts + 1e-9), 1.0)
    chosen = {tree.index(label): weight for label, weight in given.items()}
    for node in range(len(tree)):
        weights[node] *= next(
            (chosen[n] for n in reversed(tree.get_root_path(node)) if n in chosen), 1
        )
    return weights


def make_batches(plan: Plan, progress_at: Callable[[int], float] = lambda step: 0) -> BatchLoader:
    """New batches with their own image cache. Multi-scale training follows `progress_at(step)`."""
    recipe, spec, sizes = plan.recipe, plan.spec, plan.view_sizes
    memory = (plan.memory.image_memory or recipe.image_memory) * 2**20
    store = ImageCache(
        _compute_stored_size(sizes, spec.input_size),
        spec.resize,
        memory,
        recipe.enlarges_images,
        spec.intensity_range,
    )
    size_at = partial(get_scale_for_step, sizes, plan.sampler.seed, progress_at)
    augment = _fit_augmentation(recipe, plan.data, store)
    source = BatchSource(
        plan.sampler,
        store,
        augment,
        _build_target_encoder(plan),
        recipe.warm_up_images,
        plan.on_cuda,
    )
    return BatchLoader(source, size_at)


def _fit_augmentation(recipe: Recipe, data: TrainingData, store: ImageCache) -> Augmentation:
    """The recipe's augmentation, fitted to the data. The images that this reads stay in `store`."""
    augment: Any = replace(recipe.augment, flips=recipe.flips or recipe.augment.flips)
    boxed = data.boxed_for_statistics
    if recipe.measured_flips and not recipe.flips:
        flips = statistics.choose_flips(boxed, sample_for_statistics(data.image_labelled), store)
        augment = replace(augment, flips=flips if flips in recipe.measured_flips else "mirror")
    if not recipe.adapts_augmentation:
        return augment
    sources = list(map(sample_for_statistics, data.image_labelled_sources)) if boxed else []
    return replace(
        augment,
        centred=statistics.has_fixed_position(boxed),
        domain_shifts=statistics.measure_domain_shifts(boxed, sources, store),
    )


def _build_target_encoder(plan: Plan) -> TargetEncoder | ClassifierEncoder:
    if not plan.data.boxed:
        return ClassifierEncoder(plan.class_weights)
    grid = plan.spec.grid
    matcher = plan.recipe.matcher.limit_to_grid(grid)
    return TargetEncoder(plan.data.tree, grid, matcher, plan.label_rule, plan.class_weights)
