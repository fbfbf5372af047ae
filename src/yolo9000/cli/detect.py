"""Find, draw and count objects in images, videos and streams. The default model is base."""

import sys
from argparse import ArgumentParser
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yolo9000.cli.arguments import (
    add_model,
    add_sources,
    list_model_files,
    open_model,
    parse_names,
    parse_names_or_file,
    parse_output_path,
    parse_size,
)
from yolo9000.cli.runtime import (
    SkippedFiles,
    disable_ffmpeg_logs,
    hide_gpus_for_few_images,
    stop_on_signal,
)
from yolo9000.data.formats import LAYOUTS
from yolo9000.errors import InputError, format_list
from yolo9000.file_types import is_video
from yolo9000.output_locks import get_claims
from yolo9000.presets import BASE

if TYPE_CHECKING:
    from yolo9000.inference.journal import Journal
    from yolo9000.inference.sorting.labelling import PhotoLabeller

DEFAULT_OUT = Path("runs", "detect")
_MODEL_DIRECTORY_FILES = ("model.keras", "run.json", "saved_model.pb")
_PHOTO_OUTPUTS = {"summary", "sort", "megadetector"}
_OUTPUTS = {"out", "json", "csv", "table", "crops", "labels", *_PHOTO_OUTPUTS}
_LOWEST_SCORE_SHOWN = 0.0005
_OPENVINO_CONVERTER = "openvino.tools.ovc"


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    kinds = (
        "images, videos, directories, patterns such as '**/*.jpg', a camera's number, or rtsp://..."
    )
    add_sources(parser, kinds).required = False  # without a model, the first is parsed as MODEL
    parser.usage = "%(prog)s [options] [MODEL] SOURCE [SOURCE ...]"
    add = parser.add_argument
    add("--score", type=float, metavar="S", help="confidence threshold (default: the model's)")
    add("--limit", type=int, metavar="N", help="report at most N boxes for an image")
    add("--nms", type=float, metavar="IOU", help="IoU threshold of NMS (default: the model's)")
    add("--tile", action="store_true", help="cut large images into tiles of the training size")
    add(
        "--tile-size",
        dest="tile",
        type=parse_size,
        metavar="WxH",
        help="cut them into tiles of WxH",
    )
    add("--with", dest="others", action="append", metavar="MODEL", help="add this model's boxes")
    add(
        "--within",
        type=parse_names_or_file,
        metavar="A,B|FILE",
        help="the only classes that can occur, such as a region's species",
    )
    add("--track", action="store_true", help="follow objects across frames, and count each once")
    add("--resume", action="store_true", help="continue the same command after it was stopped")

    add = parser.add_argument_group("how specific labels are", "Give at most one.").add_argument
    add(
        "--tree-threshold",
        type=float,
        metavar="P",
        help="report the most specific label whose probability is above P (default: the model's)",
    )
    add(
        "--accuracy",
        type=float,
        metavar="A",
        help="use the lowest tree threshold that had a validation accuracy of A",
    )
    add("--leaf", action="store_true", help="always report a leaf of the tree")
    add("--depth", type=int, metavar="N", help="report the labels at level N; the top level is 1")
    add(
        "--classes",
        type=parse_names,
        metavar="A,B",
        help="report only these labels, from any level",
    )

    default = (
        f"Without any of these, images with their boxes drawn are written to {DEFAULT_OUT}. "
        "Otherwise, only the results that you ask for are written."
    )
    add = parser.add_argument_group("results", default).add_argument
    add(
        "--out",
        type=parse_output_path,
        metavar="DIR",
        help="write images and videos with their boxes drawn",
    )
    add("--json", type=parse_output_path, metavar="FILE", help="write the detections")
    add(
        "--csv", type=parse_output_path, metavar="FILE", help="write the counts per image and class"
    )
    add(
        "--table",
        type=parse_output_path,
        metavar="FILE",
        help="write a CSV with a row for each detection",
    )
    add(
        "--crops",
        type=parse_output_path,
        metavar="DIR",
        help="write each box's pixels, in a directory per label",
    )
    add(
        "--labels",
        type=parse_output_path,
        metavar="DIR",
        help="write a dataset for an annotation tool",
    )
    add("--to", type=str.lower, choices=LAYOUTS, help="the format of --labels (default: coco)")

    note = "Each image gets one label: a class, `empty` or `uncertain`."
    add = parser.add_argument_group("results for whole images", note).add_argument
    add("--summary", type=parse_output_path, metavar="FILE", help="write a CSV with a row for each")
    add(
        "--sort", type=parse_output_path, metavar="DIR", help="copy each into a directory per label"
    )
    add(
        "--megadetector",
        type=parse_output_path,
        metavar="FILE",
        help="write MegaDetector's JSON format",
    )
    add(
        "--empty-score",
        type=float,
        metavar="S",
        help="no image with a box above S is empty (default: the model's)",
    )


def run(
    sources: Sequence[str] = (), others: Any = (), resume: bool = False, **options: Any
) -> None:
    disable_ffmpeg_logs([options["model"], *sources])
    from yolo9000.cli import outputs
    from yolo9000.inference.journal import find_journal_path, open_journal
    from yolo9000.inference.sorting.labelling import PhotoLabeller
    from yolo9000.inference.video import is_live

    sources = _resolve_sources(sources, options)
    output_paths = {key: options.pop(key) for key in options.keys() & _OUTPUTS}
    is_sorting = not _PHOTO_OUTPUTS.isdisjoint(output_paths)
    paths = _list_paths(sources, is_sorting, options.get("track", False))
    videos = [path for path in paths if is_video(path) or is_live(path)]
    _check_options(options, output_paths, paths, videos, resume)
    is_resumable = not (videos or options.get("track")) and (resume or len(paths) > 1)
    journal_path = find_journal_path(output_paths, resume) if is_resumable else None
    model_files = [*list_model_files(options), *others]
    is_resumed = resume and journal_path is not None and journal_path.exists()
    files = [path for path in paths if not is_live(path)]
    outputs.check_outputs(output_paths, DEFAULT_OUT, [*files, *model_files], is_resumed)
    if not (videos or options.keys() & {"engine", "tile"}):
        hide_gpus_for_few_images(len(paths))
    layout = options.pop("to", "coco")
    job = options | {"others": others, "is_sorting": is_sorting}
    with _skip_openvino_converter():
        detector = _load_detector(options, others)
    with ExitStack() as stack:
        labeller = None
        if is_sorting:
            empty_score = options.pop("empty_score", None)
            labeller = stack.enter_context(PhotoLabeller(detector, options, empty_score))
            options["weak_score"] = labeller.rule.empty_score
        journal = stack.enter_context(
            open_journal(journal_path, detector, job, paths, resume, output_paths)
        )
        unopened = outputs.open_writers(
            output_paths, layout, detector, DEFAULT_OUT, sources, is_resumed
        )
        skipped = _run_job(detector, options, journal, unopened, labeller)
        if labeller:
            if not journal.is_complete:  # later photos may change a label, so nothing is copied
                output_paths.pop("sort", None)
            outputs.report_photos(output_paths, labeller, sources)
    if not journal.is_complete:
        hint = " Add --resume to continue." if journal_path else ""
        raise KeyboardInterrupt(
            f"Interrupted. The results cover only what was read until then.{hint}"
        )
    skipped.raise_if_any()


def _resolve_sources(sources: Sequence[str], options: dict[str, Any]) -> Sequence[str]:
    """The sources. If the first argument is one too, `options` gets the default model."""
    if _is_source(options["model"]):
        sources, options["model"] = [options["model"], *sources], BASE
        print(f"No model was given, so the ready-made model, {BASE}, is used.", file=sys.stderr)
    elif not sources:
        raise InputError(
            f"There is nothing to detect in: {options['model']} is not an image, a video or a "
            "directory of them. Give the images after the model."
        )
    return sources


def _list_paths(sources: Sequence[str], is_sorting: bool, track: bool) -> list[str]:
    from yolo9000.inference.sorting.job import select_images
    from yolo9000.inference.sources import list_media_files, sort_frames
    from yolo9000.inference.video import is_live

    paths = [path for s in sources for path in ([s] if is_live(s) else list_media_files(s))]
    if not paths:
        raise InputError(
            f"There are only earlier results in {format_list(sources)}. Name one of them."
        )
    paths = select_images(paths) if is_sorting else paths
    return sort_frames(paths) if track else paths


def _check_options(
    options: dict[str, Any],
    output_paths: dict[str, Path],
    paths: list[str],
    videos: list[str],
    resume: bool,
) -> None:
    from yolo9000.inference.video import format_source_name

    if "to" in options and "labels" not in output_paths:
        raise InputError("--to sets the format of --labels. Add --labels DIR.")
    if "empty_score" in options and _PHOTO_OUTPUTS.isdisjoint(output_paths):
        raise InputError("--empty-score is for --summary, --sort and --megadetector. Add one.")
    if videos and (resume or "labels" in output_paths):
        flag, names = "--resume" if resume else "--labels", map(format_source_name, videos)
        raise InputError(f"{flag} is for images. Leave out {format_list(names, 3)}.")
    if options.get("track") and (resume or not _PHOTO_OUTPUTS.isdisjoint(output_paths)):
        raise InputError("--track excludes --resume, --summary, --sort and --megadetector.")
    if options.get("track") and not videos and len(paths) == 1:
        raise InputError("--track follows objects through frames. Give a video, or leave it out.")


def _run_job(
    detector: Any,
    options: dict[str, Any],
    journal: "Journal",
    unopened_writers: Iterable[Any],
    labeller: "PhotoLabeller | None",
) -> SkippedFiles:
    """Detect, and write each result. A signal clears `journal.is_complete`."""
    from yolo9000.cli.progress import show_progress
    from yolo9000.inference.video import format_source_name, is_live

    paths = journal.remaining_paths
    live, skipped = list(filter(is_live, paths)), SkippedFiles(journal.done_count + len(paths))
    results = journal.merge_results(show_progress(detector.stream(paths, **options), paths))

    def on_stop() -> None:
        """A signal is a live source's normal end. For files, partial results replace nothing."""
        if not live:
            journal.is_complete = False
            get_claims().keep_existing_files()

    if journal.done_count:
        print(f"Resuming after {journal.done_count:,} images.", file=sys.stderr)
    with ExitStack() as stack:
        results = stack.enter_context(stop_on_signal(results, on_stop))
        if live:
            names = format_list(map(format_source_name, live))
            print(f"Reading {names}. Ctrl-C stops.", file=sys.stderr)
        writers = [stack.enter_context(context) for context in unopened_writers]
        first, has_detections = _report_results(results, writers, skipped, labeller)
    if journal.is_complete and not (has_detections or labeller):
        # NMS never drops the best box, so it is switched off.
        probe = options | {"score": _LOWEST_SCORE_SHOWN, "nms": 1.0, "limit": 1}
        probe.pop("track", None)
        top = detector.detect(first, **probe).scores.max(initial=0)
        print(
            f"Nothing passed the confidence threshold, which --score sets. The top score in the "
            f"first image is {top:.3f}."
        )
    return skipped


def _report_results(
    results: Iterable[Any],
    writers: list[Callable[[Any], object]],
    skipped: SkippedFiles,
    labeller: "PhotoLabeller | None",
) -> tuple[Any, bool]:
    """Write the results and print the counts. Returns the first image, and if a box was found."""
    from yolo9000.inference.detections import Counts

    boxes, done, first, last = Counts(), 0, None, None
    videos: list[tuple[str, Counts]] = []
    for result in results:
        if labeller:
            labeller.add(result)
        if result.detections is None:
            skipped.add(str(result.error))
            continue
        boxes += (counts := result.detections.counts())
        if result.objects is not None:
            if result.is_same_video(last):
                videos.pop()
            videos.append((result.video, result.objects))
        elif result.frame is None and not labeller:
            print(f"{result.source}: {counts}")
        first, last, done = first if done else result.image, result, done + 1
        for write in writers:
            write(result)
    if last is None:
        skipped.raise_if_any()
        raise KeyboardInterrupt  # stopped before the first frame, so keep any earlier result files
    for name, objects in videos:
        print(f"Objects in {name}: {objects}")
    if len(videos) > 1:
        print(
            f"Total in {len(videos)} videos: "
            f"{sum((counts_of_video for _, counts_of_video in videos), Counts())}"
        )
    elif done > 1 and not (videos or labeller):
        print(f"Total in {done} images: {boxes}")
        if boxes and last.frame:
            print("This counts an object again in every frame. With --track, it is counted once.")
    if last.live and last.frame >= done:
        dropped_count = last.frame + 1 - done
        print(f"{dropped_count} of {last.frame + 1} frames were dropped to keep up, or damaged.")
    return first, bool(boxes)


def _is_source(argument: str) -> bool:
    """Whether the first argument is a source. All else is a model, as those have many suffixes."""
    from yolo9000.data.images import is_image
    from yolo9000.inference.video import is_live

    if is_live(argument):
        return True
    path = Path(argument).expanduser()
    if path.is_dir():
        is_model = any((path / name).exists() for name in _MODEL_DIRECTORY_FILES)
        return not is_model and argument.lower() != BASE
    is_pattern = not path.exists() and not set("*?").isdisjoint(argument)
    return is_image(path) or is_video(argument) or is_pattern


@contextmanager
def _skip_openvino_converter() -> Iterator[None]:
    """Importing OpenVINO also imports its model converter, which is slow and unused."""
    module = sys.modules.setdefault(_OPENVINO_CONVERTER, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if module is None:
            del sys.modules[_OPENVINO_CONVERTER]


def _load_detector(options: dict[str, Any], others: list[str]) -> Any:
    shared = {key: options[key] for key in options.keys() & {"engine", "precision"}}
    detectors = [
        open_model(model_options, "detect")
        for model_options in (options, *({"model": m} | shared for m in others))
    ]
    if any(detector.unnamed for detector in detectors):
        print(
            "The model's classes have only numbers. Give their names with --names.", file=sys.stderr
        )
    if not others:
        return detectors[0]
    from yolo9000.inference.ensemble import Ensemble

    return Ensemble(detectors)
