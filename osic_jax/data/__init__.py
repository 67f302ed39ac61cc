"""Data sets, images, text and the input pipeline."""
