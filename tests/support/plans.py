"""The first stages of a run, from the keywords that `fit` takes."""

from yolo9000.training.datasets import read_training_data, resolve_builtin_datasets
from yolo9000.training.plan import make_batches, make_plan
from yolo9000.training.settings import Settings, SourceSettings


def load_training_data(*sources, **options):
    return read_training_data(SourceSettings(*sources, **options))


def build_plan(data="demo", rank=0, processes=1, **options):
    settings = Settings.from_options(data=data, **options)
    sources, _ = resolve_builtin_datasets(settings.sources)
    return make_plan(settings, read_training_data(sources), rank, processes)


def build_batches(data="demo", **options):
    return make_batches(build_plan(data, **options))
