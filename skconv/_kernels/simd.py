"""Write vector code as Python arithmetic.

A *codelet* is a Python function that runs once, at compile time: arithmetic on a `Vector` emits an
instruction, a Python loop unrolls, and `Emitter.emit_loop` emits a run-time loop. It uses only
LLVM's portable vectors. Numba loops invoke it through `call_codelet`, so neither is recompiled when
the other changes.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from scipy.special import expit

from skconv._kernels.compiler import CACHE_LINE_FLOATS, compile_callback

intrinsic: Any = numba.extending.intrinsic  # its stubs do not drop the first argument

_INDEX, _INT, _BYTE, _FLOAT = ir.IntType(64), ir.IntType(32), ir.IntType(8), ir.FloatType()


class Index:
    """An integer that is known only at run time."""

    def __init__(self, builder: ir.IRBuilder, value: Any) -> None:
        self.builder = builder
        self.value = _INDEX(value) if isinstance(value, int) else getattr(value, "value", value)

    def __add__(self, other: Index | int) -> Index:
        return Index(self.builder, self.builder.add(self.value, Index(self.builder, other).value))

    def __mul__(self, other: Index | int) -> Index:
        return Index(self.builder, self.builder.mul(self.value, Index(self.builder, other).value))

    def __mod__(self, other: int) -> Index:
        return Index(self.builder, self.builder.urem(self.value, _INDEX(other)))

    __radd__, __rmul__ = __add__, __mul__

    def select_if(self, comparison: str, other: Index, *options: Index | int) -> Index:
        """Return the first of two `options` if `comparison` holds. They default to the operands."""
        condition = self.builder.icmp_signed(comparison, self.value, other.value)
        values = (Index(self.builder, option).value for option in options or (self, other))
        return Index(self.builder, self.builder.select(condition, *values))


class Vector:
    """Floats in SIMD registers. Adding 0 and multiplying by 0 or 1 emit nothing."""

    def __init__(self, emitter: Emitter, emit: Callable[[], Iterable[ir.Value]]) -> None:
        self.emitter, self._emit = emitter, emit

    @functools.cached_property
    def parts(self) -> tuple[ir.Value, ...]:
        return tuple(self._emit())  # loading on first use keeps few registers live

    def _map_parts(self, emit: Callable[..., ir.Value], *others: Any) -> Vector:
        """Emit instructions for each part of the operands."""
        operands = (self.emitter.as_vector(operand).parts for operand in (self, *others))
        return self.emitter.as_vector(tuple(map(emit, *operands, strict=True)))

    def _emit_instruction(self, instruction: str, *others: Any) -> Vector:
        emit = getattr(self.emitter.builder, instruction)
        return self._map_parts(functools.partial(emit, flags=["contract"]), *others)

    def __add__(self, other: Any) -> Vector:
        return self if other == 0 else self._emit_instruction("fadd", other)

    def __sub__(self, other: Any) -> Vector:
        return self if other == 0 else self._emit_instruction("fsub", other)

    def __rsub__(self, other: Any) -> Vector:
        return -self + other

    def __neg__(self) -> Vector:
        return self._emit_instruction("fneg")

    def __mul__(self, other: Any) -> Any:
        if other in (0, 1, -1):
            return 0 if other == 0 else self if other == 1 else -self
        return self._emit_instruction("fmul", other)

    def __truediv__(self, other: Any) -> Vector:
        return self._emit_instruction("fdiv", other)

    def __rtruediv__(self, other: Any) -> Vector:
        return self.emitter.as_vector(other) / self

    __radd__, __rmul__ = __add__, __mul__

    def _select_if(self, comparison: str, other: Any) -> Vector:
        e, builder = self.emitter, self.emitter.builder

        def select_operand(x: ir.Value, bound: ir.Value) -> ir.Value:
            return builder.select(builder.fcmp_ordered(comparison, x, bound), x, bound)

        def clip_negative(x: ir.Value) -> ir.Value:
            """Compare as integers, on execution units that the products leave idle."""
            bits, zero = builder.bitcast(x, e.integers), e.integers(None)
            kept = builder.select(builder.icmp_signed(">", bits, zero), bits, zero)
            return builder.bitcast(kept, e.type)

        return (
            self._map_parts(clip_negative)
            if (comparison, other) == (">", 0)
            else self._map_parts(select_operand, other)
        )

    def _multiply_add(self, factor: Any, term: Any) -> Vector:
        """Multiply and add in one instruction, even where the product is needed twice."""
        e = self.emitter
        name = f"llvm.fmuladd.v{e.type.count}f32"
        return self._map_parts(
            lambda *operands: e.call_intrinsic(name, e.type, operands), factor, term
        )

    def _compute_sigmoid(self) -> Vector:
        """Return 1 / (1 + 2**x) for x = -self / ln 2, within 2e-7, with one division."""
        e, builder = self.emitter, self.emitter.builder

        def to_exponent(x: ir.Value) -> ir.Value:
            shifted = builder.shl(builder.bitcast(x, e.integers), e.integers(23))
            return builder.bitcast(shifted, e.type)

        z, to_x = self._select_if("<", 40)._select_if(">", -40), -math.log2(math.e)
        rounder = 1.5 * 2**23 + 127  # adding it leaves the exponent of 2**round(x) in the low bits
        whole = z._multiply_add(to_x, rounder)
        fraction, power = z._multiply_add(to_x, rounder - whole), whole._map_parts(to_exponent)
        # 2**f = (f*f + a*f + b) / (f*f - a*f + b): the minimax fit on [-1/2, 1/2]
        a, b = 8.6778388, 25.0391067
        numerator = (fraction + a)._multiply_add(fraction, b)
        denominator = fraction._multiply_add(-2 * a, numerator)
        return denominator / power._multiply_add(numerator, denominator)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any) -> Vector:
        """Let activations and pooling rules be written once, for arrays and for registers."""
        first, rest = self.emitter.as_vector(operands[0]), operands[1:]
        implementations: dict[Any, Callable[..., Vector]] = {
            np.add: first.__add__,
            np.maximum: functools.partial(first._select_if, ">"),
            np.minimum: functools.partial(first._select_if, "<"),
            expit: first._compute_sigmoid,
        }
        return implementations[ufunc](*rest)


class Emitter:
    """Memory access and loops for vectors of `width` floats. Offsets count floats."""

    def __init__(self, builder: ir.IRBuilder, width: int) -> None:
        self.builder, self.width = builder, width
        # LLVM keeps only powers of two in registers, so 24 floats are three parts of 8.
        self.starts = range(0, width, width & -width)
        self.type, self.integers = (ir.VectorType(t, self.starts.step) for t in (_FLOAT, _INT))

    def as_vector(self, value: Any) -> Vector:
        """Wrap a number, or an LLVM value for each part."""
        if isinstance(value, Vector):
            return value
        if not isinstance(value, tuple):
            value = (self.type([float(value)] * self.type.count),) * len(self.starts)
        return Vector(self, lambda: value)

    def call_intrinsic(self, name: str, result: ir.Type, operands: Sequence[ir.Value]) -> ir.Value:
        """Call one of LLVM's portable intrinsics."""
        kind = ir.FunctionType(result, [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, operands)

    def _get_pointer(
        self, address: Index, offset: Index | int, item: ir.Type, kind: ir.Type
    ) -> Any:
        first = self.builder.inttoptr(address.value, item.as_pointer())
        pointer = self.builder.gep(first, [Index(self.builder, offset).value])
        return self.builder.bitcast(pointer, kind.as_pointer())

    def _iter_pointers(self, address: Index, offset: Index | int) -> Iterator[Any]:
        return (
            self._get_pointer(address, offset + start, _FLOAT, self.type) for start in self.starts
        )

    def load_vector(self, address: Index, offset: Index | int) -> Vector:
        pointers = self._iter_pointers(address, offset)
        return Vector(self, lambda: (self.builder.load(pointer, align=4) for pointer in pointers))

    def broadcast_scalar(self, address: Index, offset: Index | int) -> Vector:
        scalar = self.builder.load(self._get_pointer(address, offset, _FLOAT, _FLOAT))
        first = self.builder.insert_element(self.type(ir.Undefined), scalar, _INT(0))
        part = self.builder.shuffle_vector(first, first, self.integers(None))
        return self.as_vector((part,) * len(self.starts))

    def select_vectors(self, address: Index, offset: Index, true: Any, false: Any) -> list[Vector]:
        """Select between two lists of vectors, by the boolean at `offset` bytes."""
        flag = self.builder.load(self._get_pointer(address, offset, _BYTE, _BYTE))
        select = functools.partial(self.builder.select, self.builder.trunc(flag, ir.IntType(1)))
        return [self.as_vector(a)._map_parts(select, b) for a, b in zip(true, false, strict=True)]

    def prefetch_line(self, address: Index, offset: Index) -> None:
        """Prefetch a cache line. An invalid address does not fault."""
        pointer = self._get_pointer(address, offset, _FLOAT, _FLOAT)
        options = _INT(0), _INT(3), _INT(1)  # read, high locality, data cache
        self.call_intrinsic("llvm.prefetch.p0", ir.VoidType(), [pointer, *options])

    def load_index(self, address: Index, position: Index | int) -> Index:
        pointer = self._get_pointer(address, position, _INDEX, _INDEX)
        return Index(self.builder, self.builder.load(pointer))

    def store_vector(self, address: Index, offset: Index | int, vector: Any) -> None:
        parts = self.as_vector(vector).parts
        for part, pointer in zip(parts, self._iter_pointers(address, offset), strict=True):
            self.builder.store(part, pointer, align=4)

    def copy_floats(self, target: Index, offset: Index, source: Index, floats: int) -> None:
        """Copy `floats` values from `source` to `offset` in `target`."""
        first = self._get_pointer(target, offset, _FLOAT, _FLOAT)
        second = self._get_pointer(source, 0, _FLOAT, _FLOAT)
        cgutils.raw_memcpy(self.builder, first, second, _INDEX(floats), 4, align=4)

    def store_early(self, address: Index, index: int, stride: Any, start: Index, x: Any) -> None:
        """Store at `start + index * stride` as soon as `x` is computed, to free its register."""
        value, block = self.as_vector(x).parts[-1], self.builder.block
        if getattr(value, "parent", None) is block:
            self.builder.position_after(value)
        self.store_vector(address, start + index * stride, x)
        self.builder.position_at_end(block)

    @contextlib.contextmanager
    def emit_loop(self, count: Index | int, carried: list[Any] | None = None) -> Iterator[Index]:
        """Repeat the body `count` > 0 times; it may replace the vectors in the list `carried`."""
        builder, carried = self.builder, carried or []

        def get_parts() -> list[ir.Value]:
            return [part for vector in carried for part in self.as_vector(vector).parts]

        initial = [_INDEX(0), *get_parts()]
        before, body = builder.block, builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        variables = [builder.phi(value.type) for value in initial]
        carried[:] = map(
            self.as_vector, zip(*[iter(variables[1:])] * len(self.starts), strict=True)
        )
        counter = Index(builder, variables[0])
        yield counter
        updated = [(counter + 1).value, *get_parts()]
        for variable, first, later in zip(variables, initial, updated, strict=True):
            variable.add_incoming(first, before)
            variable.add_incoming(later, builder.block)
        after = builder.append_basic_block()
        repeats = builder.icmp_signed("<", updated[0], Index(builder, count).value)
        builder.cbranch(repeats, body, after)
        builder.position_at_end(after)

    def iter_loop(self, count: Index | int, carried: list[Any]) -> Iterator[Index | int]:
        """Yield the counter of `emit_loop`, or unroll the loop if `count` is a constant."""
        if isinstance(count, int):
            yield from range(count)
        else:
            with self.emit_loop(count, carried) as counter:
                yield counter


_ir_generators: dict[str, Callable[[ir.IRBuilder, ir.Value], None]] = {}


@intrinsic(prefer_literal=True)
def _emit_body(context: Any, key: Any, arguments: Any) -> Any:
    def generate_ir(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        _ir_generators[key.literal_value](builder, values[1])

    return types.void(key, arguments), generate_ir


def compile_codelet(emit: Callable[..., None]) -> Callable[..., int]:
    """Turn `emit(emitter, *arguments, **constants)` into `(width, **constants) -> address`.

    The arguments are the integers and addresses that `call_codelet` passes at run time.
    """
    n_arguments = len(inspect.getfullargspec(emit).args) - 1
    callbacks = []  # machine code lives as long as its Python object

    @functools.cache
    def compile_variant(width: int, **constants: Any) -> int:
        def generate_ir(builder: ir.IRBuilder, address: ir.Value) -> None:
            # Align the stack, so that spilled registers do not straddle cache lines.
            builder.function.attributes.alignstack = 4 * CACHE_LINE_FLOATS
            builder.function.attributes.add("noinline")
            emitter = Emitter(builder, width)
            arguments = (emitter.load_index(Index(builder, address), i) for i in range(n_arguments))
            emit(emitter, *arguments, **constants)

        key = f"{emit.__name__} {width} {constants}"
        _ir_generators[key] = generate_ir  # Numba can cache only closures of plain values

        def run_variant(arguments: int) -> None:
            _emit_body(key, arguments)

        function = compile_callback(run_variant, key)
        callbacks.append(function)
        return int(function.address)

    return compile_variant


@intrinsic
def call_codelet(context: Any, address: Any, arguments: Any) -> Any:
    """Run the codelet at `address` on a tuple of integers and addresses."""

    def generate_ir(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_INDEX])
        stored = builder.ptrtoint(cgutils.alloca_once_value(builder, values[1]), _INDEX)
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), [stored])

    return types.void(address, types.UniTuple(types.int64, len(arguments))), generate_ir


@intrinsic
def get_address(context: Any, array: Any, indices: Any) -> Any:
    """Return the address of `array[indices]`, for a tuple of leading indices."""

    def generate_ir(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        view = context.make_array(array)(context, builder, values[0])
        address = builder.ptrtoint(view.data, _INDEX)
        for axis, index in enumerate(cgutils.unpack_tuple(builder, values[1])):
            stride = builder.extract_value(view.strides, axis)
            address = builder.add(address, builder.mul(index, stride))
        return address

    return types.int64(array, types.UniTuple(types.int64, len(indices))), generate_ir


@intrinsic
def fetch_and_increment(context: Any, address: Any) -> Any:
    """Atomically increment the integer at `address`, and return its previous value."""

    def generate_ir(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        counter = builder.inttoptr(values[0], _INDEX.as_pointer())
        return builder.atomic_rmw("add", counter, _INDEX(1), "monotonic")

    return types.int64(types.int64), generate_ir
