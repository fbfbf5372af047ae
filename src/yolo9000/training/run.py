"""A training run from start to end. `fit` lists its stages.

Importing Keras takes seconds, so the modules that need it are imported only once the input has
been checked.
"""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rich.console import Console

from yolo9000.backend_choice import check_training_device, choose_backend
from yolo9000.data.splits import choose_validation
from yolo9000.errors import InputError
from yolo9000.files import read_text, write_json
from yolo9000.inference.loading import load
from yolo9000.presets import PRESETS
from yolo9000.report.tables import create_console
from yolo9000.training import run_directory
from yolo9000.training.backbone_probe import probe_backbones
from yolo9000.training.datasets import TrainingData, read_training_data, resolve_builtin_datasets
from yolo9000.training.format2_runs import choose_format2_validation, restore_format2_plan
from yolo9000.training.initialization import (
    check_class_coverage,
    choose_initializer,
    create_format_1_initializer,
    load_source_model,
)
from yolo9000.training.loggers import check_logging_packages, create_loggers
from yolo9000.training.model_selection import ModelSelection, choose_model, fetch_or_fall_back
from yolo9000.training.plan import Plan, make_batches, make_plan
from yolo9000.training.progress import TrainingBudget, describe_adding, describe_plan
from yolo9000.training.run_directory import Record
from yolo9000.training.settings import OutputSettings, Settings
from yolo9000.training.summary import finish_adding, finish_training
from yolo9000.training.validation import Validation

if TYPE_CHECKING:
    from yolo9000.training.proposal_selection import ProposalChoice


@dataclass(frozen=True)
class Run:
    """A finished run: its directory, its best `Detector` or `Classifier`, and its `metrics.json`.

    In a run of several processes, only rank 0 gets a model and metrics.
    """

    folder: Path
    model: Any
    metrics: dict[str, Any]


class Process(NamedTuple):
    """This process's rank, from 0, among all the processes of a distributed run."""

    rank: int = 0
    processes: int = 1

    def warn(self, text: str) -> None:
        """Print even if the run is quiet, but only from rank 0."""
        create_console(self.rank > 0).print(text)

    def broadcast(self, number: int = 0) -> int:
        """Rank 0's number. Every process must call this."""
        if self.processes == 1:
            return number
        from yolo9000.model.distributed import all_reduce_sum

        return int(all_reduce_sum([0 if self.rank else number], self.processes)[0])


def fit(data: Any = None, *, callbacks: Sequence[Any] = (), **options: Any) -> Run:
    """Train a detector or a classifier, and write the best model and a report into a new directory.

    Args:
        data: A dataset with boxes, or several. With neither this nor `classify`, the run trains
            on BCCD, or on `demo` if BCCD cannot be downloaded.
        callbacks: Keras callbacks to run in addition to the built-in ones. Each epoch's logs have
            the validation metrics, such as `val_map50` and `val_map`.
        options: The options of `yolo9000 train` as keywords, such as `label_ratio=2`.
    """
    given, earlier = _read_settings(options | ({} if data is None else {"data": data}))
    check_logging_packages(given.output.log, callbacks)
    process = get_distributed_context(backend := choose_backend())
    console = create_console(given.output.quiet or process.rank > 0)
    if finished := _check_directory(given.output, earlier, process, console):
        return finished

    settings, sets = _read_data(given, earlier, process)
    record = run_directory.build_run_record(settings, sets, backend, process.processes)
    run_directory.check_same_run(earlier, record, bool(sets.missing))
    _connect_processes(process)

    source = load_source_model(settings.network)
    if proposals := _choose_network_if_adding(source, sets, console):
        with _open_output_directory(
            settings.output, sets.name, record, earlier, process
        ) as directory:
            return _add_classes(proposals, settings, sets, directory, process, console)

    _check_trainable(source, settings.network.weights, sets, earlier)
    named_data = bool(given.sources.data or given.sources.classify)
    choice = _choose_model(settings, sets, earlier, named_data, process)
    plan = _build_plan(settings, sets, source, choice, earlier, process)
    record |= {"chosen_batch": plan.images_per_update}
    record |= {"chosen_model": choice.model} if choice else {}
    with _open_output_directory(settings.output, sets.name, record, earlier, process) as directory:
        callbacks = [*callbacks, *create_loggers(settings.output.log, directory, process.rank)]
        return train(plan, directory, console, callbacks, settings.output.resume)


def train(
    plan: Plan,
    directory: Path,
    console: Console,
    callbacks: Sequence[Any] = (),
    resume: bool = False,
) -> Run:
    """Execute a plan in an existing directory. All mutable state is created here."""
    data, budget = plan.data, TrainingBudget(plan.steps, plan.seconds, plan.min_steps)
    batches = make_batches(plan, budget.compute_progress)
    validation = Validation(plan.spec, data.boxed_val, data.image_labelled_val, data.missing)
    console.print("\n".join(facts := describe_plan(plan, batches.source.augment)))
    from yolo9000.training.trainer import Trainer

    outcome = Trainer(plan, batches, validation, budget, directory, console, callbacks).run(resume)
    if plan.sampler.rank > 0:
        return Run(directory, None, {})
    return Run(
        directory, *finish_training(plan, batches, validation, outcome, directory, facts, console)
    )


def get_distributed_context(backend: str) -> Process:
    """Read from the variables that torchrun sets, or from TensorFlow's `TF_CONFIG`."""
    count = int(os.environ.get("WORLD_SIZE", "1"))
    if backend == "torch":
        distributed = count > 1 and "RANK" in os.environ
        return Process(int(os.environ["RANK"]), count) if distributed else Process()
    if not (text := os.environ.get("TF_CONFIG")):
        if count > 1:
            raise InputError("torchrun needs KERAS_BACKEND=torch. On TensorFlow, set TF_CONFIG.")
        return Process()
    try:
        config = json.loads(text)
        roles = [role for role in ("chief", "worker") for _ in config["cluster"].get(role, ())]
        return Process(
            roles.index(config["task"]["type"]) + int(config["task"]["index"]), len(roles)
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(
            "TF_CONFIG must be JSON with a `cluster` of workers and a `task`."
        ) from None


def _read_settings(options: dict[str, Any]) -> tuple[Settings, Record]:
    """The settings, and the run.json of the run to resume. That is empty for a new run."""
    if not options.get("resume"):
        return Settings.from_options(**options), {}
    directory = run_directory.find_resume_directory(options.get("out"))
    if (path := directory / run_directory.RECORD).exists():
        earlier = run_directory.read_record(path)
        return Settings.from_options(
            **run_directory.merge_resume_options(earlier, options) | {"out": directory}
        ), earlier
    if options.keys() <= {"out", "resume", "quiet"}:
        raise InputError(
            f"There is no run to resume in {directory}. "
            "Check --out, or give the options to start one."
        )
    return Settings.from_options(**options), {}


def _check_directory(
    output: OutputSettings, earlier: Record, process: Process, console: Console
) -> Run | None:
    """Reject a directory that holds another run. If the run to resume has finished, return it."""
    directory = output.directory
    if directory and earlier and not run_directory.is_unfinished(directory):
        console.print(f"The run in {directory} has already finished.")
        return Run(
            directory, load(directory), json.loads(read_text(directory / run_directory.METRICS))
        )
    if directory and not earlier and process.rank == 0:
        run_directory.check_directory_unused(directory)
    return None


def _read_data(
    settings: Settings, earlier: Record, process: Process
) -> tuple[Settings, TrainingData]:
    """The settings with the default dataset filled in, and the data that they name."""
    sources, problem = resolve_builtin_datasets(
        settings.sources, bool(settings.learning.class_weights)
    )
    if problem:
        process.warn(f"{problem}\nTraining on the synthetic set `demo` instead of BCCD.\n")
    return replace(settings, sources=sources), read_training_data(
        sources,
        # Darknet's loss has no "other" class beside an only child.
        implicit_other=settings.learning.recipe != "paper",
        # Adding classes needs no validation, so one image of each class is enough for that.
        validation_optional=settings.network.weights is not None,
        earlier_validation=earlier.get("validation_files", ()),
        choose=choose_format2_validation if _is_before_format_3(earlier) else choose_validation,
        detects_background=not _is_before_format_3(earlier),
    )


def _connect_processes(process: Process) -> None:
    if process.processes > 1:
        from yolo9000.model.distributed import connect

        connect()


@contextmanager
def _open_output_directory(
    output: OutputSettings, name: str, record: Record, earlier: Record, process: Process
) -> Iterator[Path]:
    """The run's directory. Rank 0 locks it and writes run.json; the other ranks only read it."""
    if process.rank > 0:
        yield output.directory or Path()
        return
    with run_directory.lock_output_directory(output.directory, name, bool(earlier)) as directory:
        if not earlier:
            write_json(directory / run_directory.RECORD, record)
        yield directory


def _choose_network_if_adding(
    source: Any, sets: TrainingData, console: Console
) -> "ProposalChoice | None":
    """None unless the run adds classes to the model of `--weights` instead of training it."""
    if source is None:
        return None
    from yolo9000.training.incremental import choose_network_if_adding

    return choose_network_if_adding(source, sets, console)


def _add_classes(
    proposals: "ProposalChoice",
    settings: Settings,
    sets: TrainingData,
    directory: Path,
    process: Process,
    console: Console,
) -> Run:
    from yolo9000.training.incremental import add_classes

    if process.rank > 0:
        return Run(directory, None, {})
    console.print("\n".join(facts := describe_adding(settings.network.weights, sets)))
    added = add_classes(proposals, sets, settings.sources.tree is not None, console)
    title = f"{settings.network.weights} with {sets.name}"
    return Run(directory, *finish_adding(added, title, sets, directory, facts, console))


def _check_trainable(source: Any, weights: object, sets: TrainingData, earlier: Record) -> None:
    if source is not None and not earlier:
        check_class_coverage(source, weights, sets)
    if not (sets.boxed_val or sets.image_labelled_val):
        raise InputError(
            f"{sets.name} is too small for a validation split, which training needs. "
            "Give at least two images of each class."
        )
    check_training_device()


def _choose_model(
    settings: Settings, sets: TrainingData, earlier: Record, named_data: bool, process: Process
) -> ModelSelection | None:
    """None if the user named a model."""
    network = settings.network
    if network.model or network.weights or network.backbone is not None:
        return None
    if model := earlier.get("chosen_model"):
        return ModelSelection(model, "the run was started with it")
    if not named_data:
        return ModelSelection("nano", "it needs no download")
    # Only rank 0 chooses, as another processor or network could lead to another model.
    presets = list(PRESETS)
    if process.rank > 0:
        return ModelSelection(presets[process.broadcast()], "the first process chose it")
    choice = choose_model(network, settings.learning.recipe, settings.length, sets)
    choice = probe_backbones(fetch_or_fall_back(choice), network, settings.length, sets)
    if choice.problem:
        process.warn(choice.problem)
    process.broadcast(presets.index(choice.model))
    return choice


def _build_plan(
    settings: Settings,
    sets: TrainingData,
    source: Any,
    choice: ModelSelection | None,
    earlier: Record,
    process: Process,
) -> Plan:
    # The default batch size depends on the device, and a run may be resumed on another device.
    settings = settings.replace_options(
        batch=settings.sampling.batch or earlier.get("chosen_batch"),
        model=choice.model if choice else settings.network.model,
    )
    if earlier.get("format_version") == 1 and settings.network.backbone is not None:
        initializer = create_format_1_initializer(settings.network.backbone)
    else:
        initializer = choose_initializer(settings.network, bool(sets.boxed), source)
    if source is None:
        # So that a failure is reported before a directory is made.
        initializer.preset.fetch_weights()
    initializer = replace(initializer, reason=choice.reason if choice else None)
    plan = make_plan(settings, sets, *process, initializer)
    return restore_format2_plan(plan, settings) if _is_before_format_3(earlier) else plan


def _is_before_format_3(earlier: Record) -> bool:
    return earlier.get("format_version") in (1, 2)
