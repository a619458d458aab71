"""Lazy feature maps, and the engine that splits them into tasks and computes them."""
