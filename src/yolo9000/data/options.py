"""The options for reading a dataset. The command line imports this without NumPy."""

from dataclasses import dataclass

from yolo9000.data.formats import READABLE_LAYOUTS
from yolo9000.errors import InputError, format_list

BOX_FRAMES = ("upright", "stored")


@dataclass(frozen=True)
class ReadOptions:
    """The keywords of `Dataset.load`.

    Attributes:
        layout: Which labels to read from a directory that has several layouts.
        box_frame: "stored" if the boxes were drawn without regard to the EXIF rotation.
        repair: False keeps every box as it is written, as the benchmarks' own evaluation tools do.
        strict: False reports unreadable label files in `defects` instead of raising an error.
        need_images: False keeps a COCO file's images even if their files are missing.
    """

    layout: str | None = None
    box_frame: str = "upright"
    repair: bool = True
    strict: bool = True
    need_images: bool = True

    def __post_init__(self) -> None:
        for name, choices in (("layout", READABLE_LAYOUTS), ("box_frame", BOX_FRAMES)):
            if (value := getattr(self, name)) not in (None, *choices):
                raise InputError(f"{name} is {value!r}. Give one of {format_list(choices)}.")
