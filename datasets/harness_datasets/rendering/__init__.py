"""The software renderer of the image datasets."""
