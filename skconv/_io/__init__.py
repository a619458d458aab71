"""Readers of file formats: images, masks and label tables."""
