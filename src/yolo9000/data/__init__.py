"""Datasets, images, anchors, training targets and batches. Nothing here imports Keras."""
