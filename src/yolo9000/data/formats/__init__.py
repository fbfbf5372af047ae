"""The dataset layouts: a module for each, which recognises, reads and writes it.

The other modules here are shared by all layouts:

    dataset_io: Finds a dataset's layout, and runs its reader or writer. Start reading here.
    layout: What a layout implements, the index of a dataset's files, and JSON and XML helpers.
    annotations: Turns the shapes that annotation tools draw into boxes on their images.
    collector: Merges what a reader finds into one list of classes and the splits.
    split_lists: Gives images their splits, from lists such as `train.txt` or from directories.
    class_fields: Finds the class among the attributes or choices of a region.
    unsupported: Names the files that no reader takes.
    image_labels: Reads image-level labels, with `class_directories`, `label_tables` and
        `label_merging`.
    image_finder: Finds the image file that a label refers to, with the help of
        `directory_matching`.

This module imports none of them, because `--help` lists the layouts without loading NumPy.
"""

LAYOUTS = {
    "voc": "voc:LAYOUT",
    "coco": "coco:LAYOUT",
    "csv": "csv_boxes:LAYOUT",
    "yolo": "yolo:LAYOUT",
    "cvat": "cvat:LAYOUT",
    "labelme": "simple_layouts:LABELME",
    "labelstudio": "label_studio:LAYOUT",
    "createml": "simple_layouts:CREATE_ML",
    "keras-yolo3": "simple_layouts:KERAS_YOLO3",
}
"""Where each `Layout` is defined that can be both read and written."""

READABLE_LAYOUTS = LAYOUTS | {
    "via": "via:LAYOUT",
    "huggingface": "hugging_face:LAYOUT",
    "kitti": "text_layouts:KITTI",
    "dota": "text_layouts:DOTA",
    "visdrone": "text_layouts:VISDRONE",
}
"""All layouts. If a directory has the same labels in several, the first is used."""
