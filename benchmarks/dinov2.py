"""Pretrained DINOv2-small in PyTorch, for a linear probe.

The features are the class token and the mean patch token, at 224 pixels. The weights are
``facebook/dinov2-small`` (Oquab and others, 2023), from huggingface.co.
"""

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from resnet import IMAGENET_DEVIATION, IMAGENET_MEAN
from safetensors.torch import load_file
from torch.nn import functional

WIDTH, HEAD_COUNT, LAYER_COUNT, PATCH_SIZE = 384, 6, 12, 14
TRAINING_GRID, GRID = 37, 16  # patches per side, at 518 and at 224 pixels
BATCH_SIZE = 4


@torch.inference_mode()
def compute_dinov2_features(images):
    """Return 768 features for each grey or RGB uint8 image of 224 pixels."""
    weights = load_file(hf_hub_download("facebook/dinov2-small", "model.safetensors"))

    def get_parameters(name):
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    def apply_linear(name, x):
        return functional.linear(x, *get_parameters(name))

    def apply_norm(name, x):
        return functional.layer_norm(x, [WIDTH], *get_parameters(name), eps=1e-6)

    def apply_block(prefix, x):
        normalized = apply_norm(f"{prefix}.norm1", x)
        query_key_value = (
            apply_linear(f"{prefix}.attention.attention.{name}", normalized)
            .unflatten(2, (HEAD_COUNT, -1))
            .transpose(1, 2)
            for name in ("query", "key", "value")
        )
        heads = functional.scaled_dot_product_attention(*query_key_value)
        attention = apply_linear(
            f"{prefix}.attention.output.dense", heads.transpose(1, 2).flatten(2)
        )
        x = x + attention * weights[f"{prefix}.layer_scale1.lambda1"]
        hidden = functional.gelu(
            apply_linear(f"{prefix}.mlp.fc1", apply_norm(f"{prefix}.norm2", x))
        )
        return (
            x
            + apply_linear(f"{prefix}.mlp.fc2", hidden) * weights[f"{prefix}.layer_scale2.lambda1"]
        )

    positions = weights["embeddings.position_embeddings"]
    class_token = weights["embeddings.cls_token"] + positions[:, :1]
    grid = positions[:, 1:].mT.unflatten(2, (TRAINING_GRID, TRAINING_GRID))
    patch_positions = functional.interpolate(grid, size=(GRID, GRID), mode="bicubic")
    projection = get_parameters("embeddings.patch_embeddings.projection")
    features = []
    for start in range(0, len(images), BATCH_SIZE):
        pixels = (images[start : start + BATCH_SIZE] / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION
        x = torch.from_numpy(pixels).float().permute(0, 3, 1, 2)
        x = (functional.conv2d(x, *projection, stride=PATCH_SIZE) + patch_positions).flatten(2).mT
        x = torch.cat([class_token.expand(len(x), -1, -1), x], dim=1)
        for layer in range(LAYER_COUNT):
            x = apply_block(f"encoder.layer.{layer}", x)
        x = apply_norm("layernorm", x)
        features.append(torch.hstack([x[:, 0], x[:, 1:].mean(dim=1)]).numpy())
    return np.vstack(features)
