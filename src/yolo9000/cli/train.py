"""Train a detector on boxes and image-level labels, or a classifier on the labels alone."""

from argparse import ArgumentParser
from typing import Any

from yolo9000.cli.arguments import (
    StoreOnce,
    add_read_arguments,
    add_selection,
    parse_numbers,
    parse_size,
    parse_weights,
)
from yolo9000.cli.runtime import configure_allocator
from yolo9000.training.settings import CHOICES, LOSS_WEIGHTS


def add_arguments(parser: ArgumentParser) -> None:
    def add_choice(group: Any, name: str, text: str) -> None:
        flag = "--" + name.replace("_", "-")
        group.add_argument(flag, type=str.lower, choices=CHOICES[name], help=text)

    data = parser.add_argument_group("data", "--data and --classify may be repeated.")
    add = data.add_argument
    add(
        "--data",
        action="append",
        metavar="SET",
        help="bccd (default), demo, or a set's directory or main file",
    )
    add(
        "--classify",
        action="append",
        metavar="DIRECTORY_OR_CSV",
        help="images with image-level labels",
    )
    add(
        "--background",
        action="append",
        metavar="NAME",
        help="this class of --classify has images with no object",
    )
    add("--tree", metavar="NAME_OR_FILE", help="a class tree, or wordnet (default: flat)")
    add(
        "--data-weights", type=parse_numbers, metavar="W,...", help="sampling weight of each --data"
    )
    add("--classify-weights", type=parse_numbers, metavar="W,...", help="the same for --classify")
    add("--val", action=StoreOnce, metavar="SET", help="validate on this set")
    add_read_arguments(data)
    add_selection(data)
    add(
        "--oversample",
        type=float,
        nargs="?",
        const=0.5,
        metavar="POWER",
        help="sample rare classes more often; 1 balances them (default if given: 0.5)",
    )
    add("--image-memory", type=float, metavar="MB", help="cache of decoded images (default: 768)")
    add("--feature-memory", type=float, metavar="MB", help="cache of features (default: 1400)")
    add(
        "--workers", type=int, metavar="N", help="processes that load batches (default: 0 on a CPU)"
    )

    run = parser.add_argument_group("run")
    add = run.add_argument
    add("--out", metavar="DIR", help="where to write (default: a new directory in runs/)")
    add("--resume", action="store_true", help="continue the run in --out, or the latest")
    add("--minutes", type=float, metavar="M", help="fit the whole schedule into M minutes")
    add("--epochs", type=int, metavar="N", help="train for N passes over the boxed images")
    add("--patience", type=int, metavar="N", help="stop after N validations without improvement")
    add("--seed", type=int, metavar="S", help="default: 0")
    add("--quiet", action="store_true", help="print no progress")
    add_choice(run, "log", "write each epoch's losses and metrics to DIR/tensorboard")

    model = parser.add_argument_group("model")
    add = model.add_argument
    add(
        "--model",
        "--cfg",
        action=StoreOnce,
        metavar="PRESET_OR_CFG",
        help="nano, mobilenet, dinov2, yolov2, yolo9000, darknet19 (default: chosen from the data)",
    )
    add("--weights", metavar="FILE", help="start from a trained model or Darknet's weights")
    add("--names", metavar="FILE", help="the class names of Darknet's weights, coco or voc")
    add("--backbone", metavar="NAME", help="from keras.applications, or timm/resnet18.a1_in1k")
    add_choice(model, "layers", "train all layers (default), those above the backbone, or the last")
    add("--width", type=float, help="the factor on Darknet-19's channels")
    add("--size", type=parse_size, metavar="WxH", help="input size (default: chosen from the data)")
    add("--anchors", type=int, metavar="N", help="how many anchors to fit")
    add("--nms", type=float, metavar="IOU", help="the NMS threshold stored in the model")

    recipe = parser.add_argument_group("recipe", "Each option replaces the recipe's own choice.")
    add = recipe.add_argument
    add_choice(recipe, "recipe", "default: fast")
    add("--batch", type=int, metavar="N", help="batch size (default: 8; joint 16; classifier 64)")
    add("--accumulate", type=int, metavar="N", help="accumulate gradients over N parts of a batch")
    add_choice(recipe, "optimizer", "fast uses muon, paper sgd")
    add("--learning-rate", "--lr", type=float, metavar="RATE", help="the peak learning rate")
    add_choice(recipe, "precision", "default: bfloat16 where the hardware has it")
    add_choice(recipe, "flips", "default: measured on the data")
    add(
        "--label-ratio",
        type=float,
        metavar="R",
        help="images with image-level labels per boxed image",
    )
    add_choice(recipe, "label_rule", "how an image-level label is assigned to a predicted box")
    add_choice(recipe, "box_loss", "distance-IoU, YOLOv2's, or YOLOv1's")
    add(
        "--ignore-iou",
        type=float,
        metavar="IOU",
        help="a prediction that overlaps ground truth by more is not a negative sample; 1 is off",
    )
    add(
        "--warm-up-images",
        type=int,
        metavar="N",
        help="pull predicted boxes toward their anchors for the first N images; 0 is off",
    )
    add("--loss-weights", type=parse_weights, metavar="TERM=W,...", help=", ".join(LOSS_WEIGHTS))
    add(
        "--class-weights",
        type=parse_weights,
        metavar="LABEL=W,...",
        help="loss weights of these classes",
    )


def run(**options: Any) -> None:
    from yolo9000.training.run import fit

    with configure_allocator():
        fit(**options)
