"""Finding label errors in a dataset, and choosing the images to label next."""
