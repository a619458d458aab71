"""Compiled loops on NumPy arrays, with no dependency on scikit-learn."""
