"""Build an ONNX graph by writing NumPy expressions."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from skconv._utils.base import Array
from skconv._utils.errors import import_optional

OPSET, IR_VERSION = 18, 8  # supported by ONNX Runtime 1.14, for any version of onnx

OPERATORS = {
    "absolute": "Abs",
    "add": "Add",
    "bitwise_and": "And",
    "bitwise_or": "Or",
    "divide": "Div",
    "equal": "Equal",
    "exp": "Exp",
    "expit": "Sigmoid",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "invert": "Not",
    "isnan": "IsNaN",
    "less_equal": "LessOrEqual",
    "log": "Log",
    "matmul": "MatMul",
    "maximum": "Max",
    "multiply": "Mul",
    "negative": "Neg",
    "power": "Pow",
    "sign": "Sign",
    "sqrt": "Sqrt",
    "subtract": "Sub",
}
BOOLEAN_UFUNCS = np.equal, np.greater, np.greater_equal, np.isnan, np.less_equal


class Tensor(NDArrayOperatorsMixin):
    """A symbolic value. Applying a NumPy ufunc adds a node, with constants cast to its dtype."""

    def __init__(self, graph: Graph, name: str, dtype: DTypeLike) -> None:
        self.graph, self.name, self.dtype = graph, name, np.dtype(dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **_: Any) -> Tensor:
        operands = (x if isinstance(x, Tensor) else np.asarray(x, self.dtype) for x in inputs)
        dtype = bool if ufunc in BOOLEAN_UFUNCS else self.dtype
        return self.graph.add_node(OPERATORS[ufunc.__name__], dtype, *operands)

    def apply_operator(self, operator: str, *others: Any, **attributes: Any) -> Tensor:
        """Apply an ONNX operator that keeps the dtype."""
        return self.graph.add_node(operator, self.dtype, self, *others, **attributes)

    def astype(self, dtype: DTypeLike) -> Tensor:
        if self.dtype == dtype:
            return self
        return self.graph.add_node("Cast", dtype, self, to=self.graph.get_element_type(dtype))

    def reshape_items(self, *shape: int) -> Tensor:
        """Reshape each item of the batch."""
        return self.apply_operator("Reshape", [-1, *shape])

    def transpose(self, *axes: int) -> Tensor:
        return self.apply_operator("Transpose", perm=axes)

    def replace(self, where: Tensor, value: Any) -> Tensor:
        """Return a tensor with `value` at the positions where `where` is true."""
        return self.graph.add_node("Where", self.dtype, where, np.asarray(value, self.dtype), self)


def concatenate_channels(tensors: Iterable[Tensor]) -> Tensor:
    """Concatenate `tensors` along axis 1, which holds the channels or the features."""
    first, *others = tensors
    return first.apply_operator("Concat", *others, axis=1)


class Graph:
    """An ONNX graph under construction, with one input named "images"."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.onnx = import_optional("onnx", "onnx")
        if dtype.kind not in "buif" or dtype.itemsize > 8:
            raise ValueError(f"Pixels must be real numbers of up to 64 bits; got dtype {dtype}.")
        self.input, self.shape = Tensor(self, "images", dtype), shape
        self.nodes: list[Any] = []
        self.constants: dict[str, Any] = {}

    def add_node(self, operator: str, dtype: DTypeLike, *inputs: Any, **attributes: Any) -> Tensor:
        """Add a node whose `inputs` are tensors or constants, and return its output."""
        names = [
            x.name if isinstance(x, Tensor) else self._add_constant(np.asarray(x)) for x in inputs
        ]
        name = f"{operator}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operator, names, [name], name, **attributes))
        return Tensor(self, name, dtype)

    def _add_constant(self, values: Array) -> str:
        # The name is a content hash, so all orientations of an image share one copy of the filters.
        constant = self.onnx.numpy_helper.from_array(values)
        constant.name = "constant_" + hashlib.sha256(constant.SerializeToString()).hexdigest()[:16]
        self.constants[constant.name] = constant
        return constant.name

    def get_element_type(self, dtype: DTypeLike) -> int:
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def build_model(self, outputs: Mapping[str, tuple[Tensor, tuple[int, ...]]]) -> Any:
        """Return the model that computes `outputs`, each with the shape of one item."""
        helper = self.onnx.helper

        def make_value_info(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Any:
            element_type = self.get_element_type(tensor.dtype)
            return helper.make_tensor_value_info(name, element_type, ["n", *map(int, shape)])

        output_nodes = [
            helper.make_node("Identity", [x.name], [name]) for name, (x, _) in outputs.items()
        ]
        graph = helper.make_graph(
            self.nodes + output_nodes,
            "skconv",
            [make_value_info("images", self.input, self.shape)],
            [make_value_info(name, *value) for name, value in outputs.items()],
            list(self.constants.values()),
        )
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(
            graph, producer_name="skconv", opset_imports=opsets, ir_version=IR_VERSION
        )
