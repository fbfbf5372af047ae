"""Building and compiling the model for a plan, and running Keras's `fit` on it in stages."""

import math
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import keras
from rich.console import Console

from yolo9000.data.batches import Batch, BatchLoader, BatchStatistics
from yolo9000.errors import InputError, TrainingError
from yolo9000.inference.detector import Detector
from yolo9000.inference.engines.keras_engine import KerasEngine
from yolo9000.inference.loading import get_predictor_class
from yolo9000.model import (
    ClassificationModel,
    DetectionLoss,
    DetectionModel,
    TreeLoss,
    backend,
    cuda,
    distributed,
)
from yolo9000.model.backbones import get_embedding_channels
from yolo9000.model.models import (
    SpecModel,
    clone_architecture,
    copy_weights,
    fold_batch_norm,
    load_keras,
    use_bfloat16,
)
from yolo9000.model.weight_loading import freeze_batch_norm, freeze_layers
from yolo9000.presets import NECK_TRAINING_COST
from yolo9000.training import run_directory
from yolo9000.training.callbacks import BestModelCheckpoint, EmaWeights, Schedule, StatefulCallback
from yolo9000.training.checkpoint import (
    Checkpoints,
    NonFiniteLossHandler,
    SignalHandler,
    read_checkpoint,
)
from yolo9000.training.feature_cache import (
    CALIBRATION_VIEWS,
    CachedBatches,
    CachedViews,
    CachingEngine,
    Extractors,
    extract_new_views,
    fit_class_statistics,
    load_views,
)
from yolo9000.training.object_scale import ObjectScaleEstimator
from yolo9000.training.plan import Plan
from yolo9000.training.progress import ProgressLogger, TrainingBudget
from yolo9000.training.stages import Stage
from yolo9000.training.user_callbacks import UserCallbacks
from yolo9000.training.validation import Validation, ValidationResult

MOMENTUM = 0.9
# Darknet adds 0.0005 * weight to the gradient, where momentum multiplies it. Keras's weight decay
# bypasses momentum, so it needs this larger figure to have the same effect.
SGD_DECAY = 0.0005 / (1 - MOMENTUM)
SGD_MAX_GRADIENT = 1000.0  # far above a typical norm: it only stops exploding gradients
ADAMW_DECAY = 0.05
VALIDATION_NOISE = 0.2  # of the mAP on one image; it falls with the square root of their number
FEATURE_MEMORY = 1400  # MB
STATISTICS_EPOCHS, MAX_STATISTICS_VIEWS = 2, 2000  # for class statistics, where no view is cached


@dataclass(frozen=True)
class TrainingResult:
    """The results of training that the summary reports.

    Attributes:
        history: The mean losses and the metrics at each validation.
        best: The best validation, or None if that came before the run was resumed.
        skipped_steps: How many steps had a loss or gradients that were not finite.
        statistics: The sum over the batches since the run was started or resumed.
    """

    history: list[dict[str, float]]
    best: ValidationResult | None
    best_step: int
    skipped_steps: int
    statistics: BatchStatistics


class Trainer:
    """Runs `fit` on cached features, on images, or first on one and then on the other.

    Each of these stages trains a copy of the model, which may be in bfloat16. The float32 `model`
    receives that copy's EMA weights, and is the one that is validated and saved.
    """

    def __init__(
        self,
        plan: Plan,
        batches: BatchLoader,
        validation: Validation,
        budget: TrainingBudget,
        directory: Path,
        console: Console,
        callbacks: Sequence[Any],
    ) -> None:
        self._plan, self._batches, self._validation = plan, batches, validation
        self._console = console
        self._model_path = directory / run_directory.MODEL
        self._checkpoint_path = directory / run_directory.CHECKPOINT
        self._is_chief = plan.sampler.rank == 0
        # Whichever rule trains the model, a trained one finds objects best by their ancestors.
        self._finding_rule = replace(plan.label_rule, name="ancestor")

        keras.utils.set_random_seed(plan.sampler.seed)
        self.model = build_model(plan)
        if plan.initializer.load_into:
            console.print("\n".join(plan.initializer.load_into(self.model)))
        # The frozen stage replaces these three while it lasts.
        self._runner = get_predictor_class(plan.spec).of(self.model)
        self._top: SpecModel | None = None  # the neck and heads that validate on cached features
        self._samples_at = batches.source.get_samples
        self._statistics = BatchStatistics()

        data = plan.data
        self._display = ProgressLogger(console, bool(data.boxed), bool(data.image_labelled))
        self._schedule = schedule = Schedule(budget, plan.recipe.schedule)
        self._ema = EmaWeights(schedule, plan.recipe.ema)
        self._guard = NonFiniteLossHandler(schedule, lambda step: self._samples_at(step))
        self._signal_handler = SignalHandler(schedule, plan.sampler.rank, plan.sampler.processes)
        # A pretrained model starts close to its best, so chance alone could pick an early one.
        images = len(data.boxed_val) + len(data.image_labelled_val)
        noise = VALIDATION_NOISE / math.sqrt(images) if plan.stages[0].inputs == "features" else 0
        self._best = BestModelCheckpoint(
            schedule,
            validation,
            self._get_ema_predictor,
            self._model_path,
            plan.length.patience,
            self._display,
            noise,
        )
        self._user_callbacks = UserCallbacks(
            callbacks,
            plan,
            schedule,
            self._best if self._is_chief else None,
            lambda: validation.evaluate(self._get_ema_predictor()).logs,
        )
        self._resumable: dict[str, StatefulCallback] = {  # checkpoints store these names
            "schedule": schedule,
            "guard": self._guard,
            "average": self._ema,
            "sizes": ObjectScaleEstimator(
                schedule, batches, data, self._finding_rule, self._get_ema_predictor
            ),
        } | ({"best": self._best} if self._is_chief else {})
        self._checkpoints = Checkpoints(
            self._checkpoint_path if self._is_chief else None,
            self._resumable,
            self._signal_handler,
            self._best.save_if_missing,
        )

    def run(self, resume: bool) -> TrainingResult:
        """Train, from the directory's checkpoint if `resume` is set.

        Rank 0 saves the best model.
        """
        best, path = self._best, self._checkpoint_path
        resuming = resume and path.exists()
        progress = read_checkpoint(path, {})["schedule"]["progress"] if resuming else 0
        train_functions = {"features": self._train_on_features, "images": self._train_on_images}
        try:
            with backend.enable_determinism(), self._signal_handler.handle_signals():
                for stage in self._plan.stages:
                    # A run that stopped early has not reached the start of the next stage.
                    if stage.start <= progress < stage.end:
                        train_functions[stage.inputs](stage, resuming)
                        resuming, progress = False, self._schedule.progress
                self._user_callbacks.finish()
        except OSError as error:
            raise TrainingError(
                f"Cannot continue in {path.parent}: {error}. The last checkpoint and model, if "
                "any, are kept. Free some disk space, and add --resume."
            ) from error
        skipped_steps = self._guard.skipped
        return TrainingResult(
            best.history, best.scores, best.best_step, skipped_steps, self._statistics
        )

    def _get_ema_predictor(self) -> Any:
        """The `Detector` or `Classifier`, updated to the current EMA weights."""
        weights = self._ema.get_weights()
        for model in filter(None, (self.model, self._top)):
            model.set_last_weights(weights)
        return self._runner

    def _train_on_features(self, stage: Stage, resuming: bool) -> None:
        if not resuming:
            self._schedule.budget.start()
        trained = self._begin_stage(stage, self.model.clone_neck_and_heads(), resuming)
        if self._plan.on_cuda:
            self._train_on_new_features(stage, trained)
        else:
            self._train_on_cached_features(stage, trained, resuming)
        self._ema.reset()

    def _train_on_new_features(self, stage: Stage, trained: SpecModel) -> None:
        """A GPU runs the backbone on every batch in less time than a cache takes to upload it."""
        plan = self._plan
        backbone = fold_batch_norm(
            self.model.extract_backbone(), _choose_precision(plan) == "bfloat16"
        )
        extract = cuda.CapturedFunction(backend.create_inference_function(backbone))
        self._fit(trained, self._load_image_batches(), lambda images: tuple(extract(images)))
        self._get_ema_predictor()  # the next stage starts from these weights
        if stage.fits_class_statistics and self._is_chief:
            image_count = len(plan.data.boxed) + len(plan.data.image_labelled)
            count = min(STATISTICS_EPOCHS * image_count, MAX_STATISTICS_VIEWS)
            views = extract_new_views(
                self._batches, KerasEngine(self.model.extract_backbone()), count
            )
            self._add_class_statistics(views, lambda _, model: KerasEngine(model))

    def _train_on_cached_features(self, stage: Stage, trained: SpecModel, resuming: bool) -> None:
        schedule, image_runner = self._schedule, self._runner
        engine, batches = self._open_feature_caches()
        with closing(batches), backend.limit_torch_threads():
            if resuming:  # the clock is not running yet
                self._console.print("Computing the cached features again.")
                batches.fill(schedule.step, lambda: self._signal_handler.received)
            self._fit(trained, batches.iterate_from(schedule.step))
            self._get_ema_predictor()  # the next stage starts from these weights
            if stage.fits_class_statistics and self._is_chief:
                views = batches.iterate_cached_features(schedule.step)
                self._add_class_statistics(views, lambda top, _: engine.replace_top(top))
        self._runner, self._top = image_runner, None
        self._samples_at = self._batches.source.get_samples

    def _open_feature_caches(self) -> tuple[CachingEngine, CachedBatches]:
        """Switch validation and training over to the frozen backbone's cached features."""
        spec, pretrained = self.model.spec, self._plan.initializer.preset.pretrained
        assert pretrained
        views = load_views(self._batches, 0)[0][:CALIBRATION_VIEWS]
        extractors = Extractors(self.model.extract_backbone(), spec)
        exact, fastest = (
            extractors.exact,
            extractors.create_throughput_engine([view.pixels for view in views]),
        )
        del extractors  # frees its serialised graph
        self._top = self.model.clone_neck_and_heads()
        engine = CachingEngine(exact, self._top)
        self._runner = get_predictor_class(spec)(spec, lambda: engine, lambda: self.model)
        if self._is_chief:
            self._validation(self._runner)  # fills its cache, so that validations can be timed
        recipe, size = self._plan.recipe, spec.input_size
        new_fraction = recipe.new_views or NECK_TRAINING_COST.estimate_seconds(
            size
        ) / pretrained.view.estimate_seconds(size)
        memory = (self._plan.memory.feature_memory or FEATURE_MEMORY) * 2**20
        batches = CachedBatches(
            self._batches, fastest, new_fraction, memory, recipe.channel_dropout
        )
        self._samples_at = batches.get_samples
        return engine, batches

    def _add_class_statistics(
        self, views: CachedViews, make_engine: Callable[[SpecModel, SpecModel], Any]
    ) -> None:
        """Give the best model its class means, and a discriminant unless that validates worse.

        Args:
            make_engine: Gives an engine from a model's neck and heads, and the whole model.
        """
        model = load_keras(self._model_path)
        if model.spec.means:  # the run was stopped just after this, and resumed
            return
        top = model.clone_neck_and_heads()
        discriminant, means = fit_class_statistics(
            top,
            get_embedding_channels(model.network),
            views,
            self._finding_rule,
            self._plan.recipe.discriminant,
        )
        model.spec = replace(model.spec, means=means)
        if discriminant:
            refined = discriminant.attach_to_model(model)
            engine = make_engine(discriminant.attach_to_model(top), refined)
            if self._best.save_if_not_worse(
                Detector(refined.spec, lambda: engine, lambda: refined)
            ):
                self._console.print("Added a linear discriminant, to separate the classes better.")
                return
        self._best.save(model)

    def _train_on_images(self, stage: Stage, resuming: bool) -> None:
        copy = type(self.model)(clone_architecture(self.model.network), self._plan.spec)
        copy_weights(self.model, copy)
        if stage.freezes_statistics:
            freeze_batch_norm(copy)
        self._fit(self._begin_stage(stage, copy, resuming), self._load_image_batches())

    def _load_image_batches(self) -> Generator[Batch, None, None]:
        plan = self._plan
        convert = cuda.to_pinned_tensors if plan.on_cuda else tuple
        return self._batches.iterate_from(self._schedule.step, plan.worker_count, convert)

    def _begin_stage(self, stage: Stage, trained: SpecModel, resuming: bool) -> SpecModel:
        plan, schedule = self._plan, self._schedule
        _compile_model(trained, plan, stage.peak_rate, self._console)
        schedule.begin_stage(stage.peak_rate, stage.start, stage.end)
        if resuming:
            self._checkpoints.restore(self._checkpoint_path, trained)
            self._console.print(f"Resuming after step {schedule.step}.")
        count = plan.sampler.processes
        if (
            count > 1
            and distributed.all_reduce_sum([schedule.step], count)[0] != schedule.step * count
        ):
            raise InputError(
                f"Not every process can read {self._checkpoint_path}. Put it on a shared disk."
            )
        return trained

    def _fit(
        self,
        trained: SpecModel,
        batches: Generator[Batch, None, None],
        transform_inputs: Callable[[Any], Any] = lambda inputs: inputs,
    ) -> None:
        plan, device = self._plan, backend.get_device()
        steps, seed = plan.sampler.steps_per_epoch, plan.sampler.seed
        seeding = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda *_, **__: backend.seed_dropout(seed, self._schedule.step)
        )
        backend.trace_train_function_once(trained)
        if plan.on_cuda:  # DDP's collectives are not captured
            cuda.wrap_train_function(trained, uses_graphs=plan.sampler.processes == 1)

        def prepare_batch(batch: Batch) -> tuple[Any, ...]:
            self._statistics.add(batch.statistics)
            inputs, *targets = (
                cuda.copy_to_device(batch.data, device) if plan.on_cuda else batch.data
            )
            return transform_inputs(inputs), *targets

        callbacks = seeding, *self._resumable.values(), self._user_callbacks
        with self._display, closing(batches):
            data = map(prepare_batch, batches)
            first = next(data)
            trained.fit(
                backend.as_training_data(chain([first], data), first),
                initial_epoch=self._schedule.step // steps,
                epochs=sys.maxsize,  # the schedule ends the stage
                steps_per_epoch=steps,
                callbacks=[*callbacks, self._signal_handler, self._checkpoints],
                shuffle=False,
                verbose=0,
            )


def build_model(plan: Plan) -> SpecModel:
    network = plan.initializer.build_network(tuple(scale.stride for scale in plan.spec.grid.scales))
    return (DetectionModel if plan.data.boxed else ClassificationModel)(network, plan.spec)


def build_optimizer(name: str, rate: float, accumulate: int = 1) -> keras.Optimizer:
    shared = {"gradient_accumulation_steps": accumulate if accumulate > 1 else None}
    if name == "sgd":
        optimizer = keras.optimizers.SGD(
            rate, MOMENTUM, weight_decay=SGD_DECAY, global_clipnorm=SGD_MAX_GRADIENT, **shared
        )
    else:
        optimizer = keras.optimizers.AdamW(rate, weight_decay=ADAMW_DECAY, beta_2=0.99, **shared)
    optimizer.exclude_from_weight_decay(var_names=["gamma", "beta", "bias"])
    return optimizer


def _compile_model(model: SpecModel, plan: Plan, rate: float, console: Console) -> None:
    recipe, data = plan.recipe, plan.data
    if (precision := _choose_precision(plan)) == "bfloat16":
        use_bfloat16(model.network)
        if isinstance(model, DetectionModel) and model.edge_network:
            use_bfloat16(model.edge_network)
    freeze_layers(model, plan.layers)
    optimizer = build_optimizer(recipe.optimizer, rate, plan.accumulate)
    loss: Any = TreeLoss(data.tree, recipe.label_smoothing)
    if data.boxed:
        has_labels, has_warm_up = bool(data.image_labelled), bool(recipe.warm_up_images)
        loss = DetectionLoss(recipe.loss, has_labels, data.boxed.partly_labelled, has_warm_up)
    processes, muon_dtype = plan.sampler.processes, None
    if recipe.optimizer == "muon":  # bfloat16's rounding could differ between machines
        muon_dtype = precision if processes == 1 else "float32"
    model.compile(distributed.FiniteGradientOptimizer(optimizer, processes, muon_dtype), loss=loss)
    count = sum(math.prod(weight.shape) for weight in model.trainable_weights)
    device = f"{backend.BACKEND} ({backend.get_device()})"
    console.print(f"Training {count:,} weights on {device}, in {precision}.")


def _choose_precision(plan: Plan) -> str:
    return plan.recipe.precision or ("bfloat16" if backend.has_fast_bfloat16() else "float32")
