"""Bad input gets one message, before any training."""

import re
import shlex
from pathlib import Path

import pytest

from support.common import run_python, write_file, write_image
from yolo9000 import fit
from yolo9000.cli import build_parser, main
from yolo9000.training.settings import Settings


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --data nowhere", "nowhere does not exist"),
        ("train --data bccd", "YOLO9000_OFFLINE forbids"),
        ("train --data empty", "0 images and no box labels"),
        ("train --data blank", "have no boxes"),
        ("train --data demo --tree blood", "Unknown labels in the train images of demo: round"),
        ("train --data demo --classify pets", "Unknown labels in the train images of pets: cat"),
        ("train --data boxes --data-weights 1,2", "for each of 1 sets"),
        ("tree convert blood earlier/model.keras", "add --force"),
        ("tree show blood --under wbcs", "Did you mean 'WBC'"),
        ("train --data boxes --val boxes", "Give --val different images"),
        ("train --data broken", "Cannot read the image"),
        ("train --data demo --class-weights rung=2", "Did you mean 'ring'"),
        ("train --data demo --size 400", "Try 384 or 416"),
        ("train --data demo --minutes 0", "minutes is 0.0"),
        ("train --data demo --minutes 1 --epochs 1", "Give one of them"),
        ("train --data demo --loss-weights boxes=1", "only box, object"),
        ("train --data demo --out earlier", "already holds a run"),
        ("train --recipe slow", "invalid choice"),
        ("detect nowhere.keras pets", "no model at nowhere.keras"),
        ("detect earlier nothing.jpg", "nothing.jpg does not exist"),
        (
            "detect earlier --json pets/cat/0.png pets/cat/1.png",
            "is not an earlier result of `detect --json`",
        ),
        ("evaluate earlier --data demo", "not a whole .keras file"),
    ],
)
def test_invalid_input_gives_one_error_message(command, message, capsys):
    Path("empty").mkdir()
    write_file("earlier/model.keras", "precious")
    for number in range(3):
        write_image(f"pets/cat/{number}.png")
        for directory, row in {
            "blank": "",
            "boxes": "0 .5 .5 .2 .2",
            "broken": "0 .5 .5 .2 .2",
        }.items():
            write_image(f"{directory}/{number}.jpg", (300, 300))
            write_file(f"{directory}/{number}.txt", row)
    write_file("broken/1.jpg", Path("broken/1.jpg").read_bytes()[:-400])

    assert main(shlex.split(command)) == 2
    error = capsys.readouterr().err
    assert message in error
    assert error.count("\n") == 1
    assert not Path("runs").exists()
    assert Path("earlier/model.keras").read_text() == "precious"


def test_every_setting_is_an_option_and_is_documented(pytestconfig, capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args(["train", "--help"])
    usage = capsys.readouterr().out
    manual = (pytestconfig.rootpath / "docs" / "training.md").read_text()
    flags = {"--" + name.replace("_", "-") for name in Settings().to_dict()}
    assert flags <= set(re.findall(r"(?m)^  (--[\w-]+)", usage))
    assert flags <= set(re.findall(r"`(--[\w-]+)", manual))


def test_misspelt_keyword_is_rejected():
    with pytest.raises(TypeError, match="unexpected keyword argument 'epoch'"):
        fit("demo", epoch=1)


def test_help_and_tree_import_no_heavy_library():
    script = (
        "import sys, yolo9000, yolo9000.cli; yolo9000.cli.build_parser();"
        "yolo9000.WordTree.load('blood');"
        "print(*sorted({'keras', 'torch', 'tensorflow', 'cv2', 'nltk'} & set(sys.modules)))"
    )
    assert run_python("-c", script) == "\n"
    assert "--classify" in run_python("-m", "yolo9000.train", "--help")
