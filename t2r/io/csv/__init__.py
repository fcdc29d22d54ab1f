"""A CSV reader that detects the dialect."""

MAX_COLUMNS = 20_000
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
