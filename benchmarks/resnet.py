"""A pretrained ResNet-18 in ONNX Runtime, as a linear probe uses it.

Images are resized to 224 pixels, and the features are the means of all four stages. The weights
are timm's ``resnet18.a1_in1k`` (Wightman, Touvron and Jégou, 2021), from huggingface.co.
"""

import joblib
import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from skconv._export.graph import Graph

IMAGENET_MEAN, IMAGENET_DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
NETWORK_SIZE = 224


def _build_graph(size):
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def apply_convolution(x, conv, norm, stride=1):
        """Apply a convolution with its batch normalisation folded in."""
        gain = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        filters = weights[f"{conv}.weight"] * gain[:, None, None, None]
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * gain
        return x.apply_operator(
            "Conv", filters, bias, strides=[stride] * 2, pads=[filters.shape[3] // 2] * 4
        )

    graph = Graph((size, size, 3), np.dtype(np.uint8))
    x = (graph.input.astype(np.float32) / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION
    scales = np.float32(
        [1, 1, *[(NETWORK_SIZE + 1e-3) / size] * 2]
    )  # the output's size rounds down
    x = x.transpose(0, 3, 1, 2).apply_operator("Resize", np.float32([]), scales, mode="linear")
    x = apply_convolution(x, "conv1", "bn1", 2).apply_operator("Relu")
    x = x.apply_operator("MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    means = []
    for stage in range(1, 5):
        for unit in range(2):
            prefix, stride = f"layer{stage}.{unit}.", 2 if stage > 1 and unit == 0 else 1
            y = apply_convolution(x, prefix + "conv1", prefix + "bn1", stride).apply_operator(
                "Relu"
            )
            if stride == 2:
                x = apply_convolution(x, prefix + "downsample.0", prefix + "downsample.1", 2)
            x = (apply_convolution(y, prefix + "conv2", prefix + "bn2") + x).apply_operator("Relu")
        means.append(x.apply_operator("GlobalAveragePool").apply_operator("Flatten"))
    features = means[0].apply_operator("Concat", *means[1:], axis=1)
    return graph.build_model({"features": (features, (960,))}).SerializeToString()


def load_resnet18(size):
    """Return a function of grey or RGB uint8 images of that size, and of a batch size."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = joblib.cpu_count()
    session = onnxruntime.InferenceSession(_build_graph(size), options)

    def compute_features(images, batch=8):
        rgb_images = np.broadcast_to(images, (*images.shape[:3], 3))
        batches = (
            rgb_images[start : start + batch].copy() for start in range(0, len(rgb_images), batch)
        )
        return np.vstack([session.run(None, {"images": part})[0] for part in batches])

    return compute_features
