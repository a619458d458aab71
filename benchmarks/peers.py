"""The same features from PyTorch, ONNX Runtime and OpenVINO, written for speed.

All get the model's own filters with the rescaling folded in, compute one convolution for both
signs, and skip the positions that no pool covers.
"""

import numpy as np
import onnx
import onnxruntime
import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper


def _get_constants(shape, model):
    convolution = model[0]
    encoder = convolution.encoder_
    reflected = ((shape.patch - 1) // 2, shape.patch // 2) if shape.padding == "same" else (0, 0)
    return {
        "filters": np.ascontiguousarray(convolution.filters_.transpose(0, 3, 1, 2)),
        "bias": np.float32(convolution.bias_),
        "center": np.float32(convolution.center_).reshape(1, -1, 1, 1),
        "scale": np.float32(convolution.scale_).reshape(1, -1, 1, 1),
        "threshold": getattr(encoder[-1], "threshold_", 0.0),
        "floor": getattr(encoder[0], "floor_", 0.0),
        "reflected": reflected,
        "needed": (shape.used_side - 1) * shape.stride + shape.patch,
    }


def build_torch_extractor(shape, model, device="cpu", memory_format=torch.channels_last):
    """Return a function from a tensor of uint8 images to features."""
    c = _get_constants(shape, model)
    filters, bias, center, scale = (
        torch.tensor(c[name], device=device) for name in ("filters", "bias", "center", "scale")
    )
    filters, t = filters.contiguous(memory_format=memory_format), float(c["threshold"])
    floor, needed = float(c["floor"]), c["needed"]

    def pool_maps(maps):
        if shape.rule == "max":
            return F.max_pool2d(maps, shape.pool, shape.pool_stride)
        if shape.pool == shape.used_side:
            return maps.mean((2, 3), keepdim=True)
        if device != "cpu" and not shape.pool_stride:  # a reduction fuses with the activation
            cells = shape.used_side // shape.pool, shape.pool
            return maps.unflatten(3, cells).unflatten(2, cells).mean((3, 5))
        return F.avg_pool2d(maps, shape.pool, shape.pool_stride)

    def run(images):
        x = images.permute(0, 3, 1, 2).float().sub_(center).mul_(scale)
        if shape.padding == "same":
            x = F.pad(x, 2 * c["reflected"], "reflect")
        x = x[:, :, :needed, :needed].contiguous(memory_format=memory_format)
        if shape.normalized:
            z = F.conv2d(x, filters, None, shape.stride)
            mean = F.avg_pool2d(x.mean(1, keepdim=True), shape.patch, shape.stride)
            square = F.avg_pool2d((x * x).mean(1, keepdim=True), shape.patch, shape.stride)
            z.mul_((square - mean * mean + floor).rsqrt_())
            z = z.add_(bias.view(1, -1, 1, 1) - t)
        else:
            z = F.conv2d(x, filters, bias - t, shape.stride)
        if shape.activation == "sigmoid":
            pooled = pool_maps(z.sigmoid_())
        elif shape.activation == "threshold":
            pooled = pool_maps(z.relu_())
        else:
            negative = pool_maps(torch.rsub(z, -2 * t).relu_())
            pooled = torch.cat([pool_maps(z.relu_()), negative], 1)
        return pooled.permute(0, 2, 3, 1).reshape(len(images), -1)

    return run


def build_pytorch_runner(shape, model, threads):
    """Return a function from a batch of uint8 images to features."""
    features = build_torch_extractor(shape, model)

    @torch.inference_mode()
    def run(images):
        torch.set_num_threads(threads)
        return features(torch.from_numpy(images)).numpy()

    return run


def _build_graph(shape, model):
    """Return the same function as a serialised ONNX model."""
    c = _get_constants(shape, model)
    nodes, constants = [], []

    def add_node(kind, *inputs, **attributes):
        names = []
        for value in inputs:
            if not isinstance(value, str):
                array = np.asarray(value, np.float32 if isinstance(value, float) else None)
                constants.append(numpy_helper.from_array(array, value := f"c{len(constants)}"))
            names.append(value)
        nodes.append(helper.make_node(kind, names, [f"n{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def pool_maps(maps):
        kind = "MaxPool" if shape.rule == "max" else "AveragePool"
        if shape.pool == shape.used_side:
            return add_node("Global" + kind, maps)
        step = shape.pool_stride or shape.pool
        return add_node(kind, maps, kernel_shape=[shape.pool] * 2, strides=[step] * 2)

    x = add_node(
        "Cast", add_node("Transpose", "images", perm=[0, 3, 1, 2]), to=onnx.TensorProto.FLOAT
    )
    x = add_node("Mul", add_node("Sub", x, c["center"]), c["scale"])
    if shape.padding == "same":
        before, after = c["reflected"]
        x = add_node("Pad", x, [0, 0, before, before, 0, 0, after, after], mode="reflect")
    if shape.used_side < shape.map_side:
        x = add_node("Slice", x, [0, 0], [c["needed"]] * 2, [2, 3])
    window = {"kernel_shape": [shape.patch] * 2, "strides": [shape.stride] * 2}
    t = float(c["threshold"])
    if shape.normalized:
        mean = add_node("AveragePool", add_node("ReduceMean", x, [1]), **window)
        square = add_node(
            "AveragePool", add_node("ReduceMean", add_node("Mul", x, x), [1]), **window
        )
        energy = add_node(
            "Add", add_node("Sub", square, add_node("Mul", mean, mean)), float(c["floor"])
        )
        z = add_node(
            "Mul",
            add_node("Conv", x, c["filters"], **window),
            add_node("Reciprocal", add_node("Sqrt", energy)),
        )
        z = add_node("Add", z, (c["bias"] - t).reshape(1, -1, 1, 1))
    else:
        z = add_node("Conv", x, c["filters"], c["bias"] - t, **window)
    pooled = pool_maps(add_node("Sigmoid" if shape.activation == "sigmoid" else "Relu", z))
    if shape.activation == "two_sided":
        # As a 1x1 depthwise convolution, the other sign stays in the runtime's blocked layout.
        minus = -np.ones((shape.n_filters, 1, 1, 1), np.float32)
        shift = np.full(shape.n_filters, -2 * t, np.float32)
        negative = add_node("Relu", add_node("Conv", z, minus, shift, group=shape.n_filters))
        pooled = add_node("Concat", pooled, pool_maps(negative), axis=1)
    features = add_node("Flatten", add_node("Transpose", pooled, perm=[0, 2, 3, 1]))

    size = ["n", shape.side, shape.side, shape.channels]
    graph = helper.make_graph(
        nodes,
        "features",
        [helper.make_tensor_value_info("images", onnx.TensorProto.UINT8, size)],
        [helper.make_tensor_value_info(features, onnx.TensorProto.FLOAT, ["n", "features"])],
        constants,
    )
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    return proto.SerializeToString()


def build_onnx_runner(shape, model, threads):
    return run_graph(_build_graph(shape, model), threads)


def run_graph(graph, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(graph, options)
    return lambda images: session.run(None, {"images": images})[0]


def build_openvino_runner(shape, model, threads):
    import openvino  # here, since the GPU's benchmark does without it

    options = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,  # which would bind the other contenders to one core too
    }
    core = openvino.Core()
    compiled = core.compile_model(core.read_model(_build_graph(shape, model)), "CPU", options)
    return lambda images: compiled(images)[0]


PEERS = {
    "ONNX Runtime": build_onnx_runner,
    "PyTorch": build_pytorch_runner,
    "OpenVINO": build_openvino_runner,
}
