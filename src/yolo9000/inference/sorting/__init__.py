"""One label for each photo, with a cautious "empty": `detect --summary`, `--sort` and the like."""
