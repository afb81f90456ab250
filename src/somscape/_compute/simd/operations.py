"""SIMD registers as Numba values: LLVM vectors, lowered for the CPU that Numba targets.

Lanes hold float32, float64, int32 or booleans. A vector is one register wide unless a constant
`width` is passed; a wider vector spans several registers, which is how kernels block their loops.
Arithmetic, bitwise and comparison operators work between vectors, and between a vector and a
scalar, which is cast to the vector's dtype. Offsets count elements of a C-ordered array and are
not bounds-checked.
"""

import inspect
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.types import Array, NumberClass, Type, intp
from numba.core.typing.templates import Signature
from numba.extending import intrinsic

from somscape._compute.simd.vector_type import I32, Call, Vector, find_vector_type, make_constant

_TRIPLE, _, _FEATURE_LIST = cpu_target.target_context.codegen().magic_tuple()
_FEATURES = set(_FEATURE_LIST.split(","))
#: The number of float32 or int32 values in a register, and of float64 values.
WIDTH = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
HALF = WIDTH // 2
#: The number of vector registers.
REGISTERS = 32 if WIDTH == 16 or _TRIPLE.startswith(("aarch64", "arm64")) else 16
#: Whether `dot_pairs` is one instruction.
HAS_PAIR_DOTS = "+avx512bw" in _FEATURES if WIDTH == 16 else "+avx2" in _FEATURES

#: The annotation of a vector in compiled code, where Numba infers its dtype and width.
Lanes = Any
_Lowering = tuple[Signature, Callable[[Call], object]]


def _operation(typer: Callable[..., _Lowering]) -> Any:
    """Define an intrinsic from a function of argument types that returns (signature, emitter)."""

    def define(_context: object, *argument_types: Type) -> tuple[Signature, Callable[..., object]]:
        signature, emit = typer(*argument_types)

        def generate(*arguments: Any) -> object:
            result = emit(Call(*arguments))
            return None if signature.return_type is types.none else result

        return signature, generate

    context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_ONLY)
    parameters = [context, *inspect.signature(typer).parameters.values()]
    define.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    define.__name__, define.__doc__ = typer.__name__, typer.__doc__
    return intrinsic(prefer_literal=True)(define)


def _make_vector_type(dtype: Type, width: Type | None) -> Vector:
    element: Any = types.unliteral(dtype)
    if isinstance(width, types.IntegerLiteral):
        return Vector(element, width.literal_value)
    if width is not None:
        raise TypeError(f"width must be a compile-time constant; got {width}")
    return Vector(element, WIDTH * 32 // element.bitwidth)


@_operation
def load(array: Array, offset: Type, width: Type | None = None) -> _Lowering:
    vector = _make_vector_type(array.dtype, width)
    signature = vector(array, intp, width or types.none)
    return signature, lambda c: c.builder.load(c.get_pointer(0, c.args[1], vector), align=1)


@_operation
def load_first(array: Array, offset: Type, count: Type, width: Type | None = None) -> _Lowering:
    """Load at most `count` values; the other lanes are zero and access no memory."""
    vector = _make_vector_type(array.dtype, width)

    def emit(c: Call) -> ir.Value:
        pointer, zeros = c.get_pointer(0, c.args[1], vector), c.get_ir_type(vector)(None)
        mask = c.make_prefix_mask(c.args[2], vector.width)
        return c.call_intrinsic("llvm.masked.load.{}.p0", vector, pointer, I32(1), mask, zeros)

    return vector(array, intp, intp, width or types.none), emit


@_operation
def store(array: Array, offset: Type, value: Vector) -> _Lowering:
    signature = types.none(array, intp, Vector(array.dtype, value.width))
    return signature, lambda c: c.builder.store(c.args[2], c.get_pointer(0, c.args[1], value), 1)


@_operation
def store_first(array: Array, offset: Type, count: Type, value: Vector) -> _Lowering:
    """Store at most `count` values."""

    def emit(c: Call) -> None:
        mask = c.make_prefix_mask(c.args[2], value.width)
        operands = c.args[3], c.get_pointer(0, c.args[1], value), I32(1), mask
        c.call_intrinsic("llvm.masked.store.{}.p0", value, *operands, void=True)

    return types.none(array, intp, intp, Vector(array.dtype, value.width)), emit


@_operation
def load_scalar(array: Array, offset: Type) -> _Lowering:
    """Load one value at a flat offset, without the check for a negative index."""
    return array.dtype(array, intp), lambda c: c.builder.load(c.get_pointer(0, c.args[1]))


@_operation
def prefetch(array: Array, offset: Type) -> _Lowering:
    """Prefetch the cache line of the value at `offset`."""

    def emit(c: Call) -> None:
        address = c.builder.bitcast(c.get_pointer(0, c.args[1]), cgutils.voidptr_t)
        c.call_intrinsic("llvm.prefetch.p0", None, address, I32(0), I32(2), I32(1))

    return types.none(array, intp), emit


@_operation
def gather(array: Array, offsets: Vector) -> _Lowering:
    """Load each lane from its own offset."""
    vector = Vector(array.dtype, offsets.width)

    def emit(c: Call) -> ir.Value:
        result = c.get_ir_type(vector)(None)
        for i in map(I32, range(vector.width)):  # Gather instructions are no faster on most CPUs.
            offset = c.builder.zext(c.builder.extract_element(c.args[1], i), cgutils.intp_t)
            result = c.builder.insert_element(result, c.builder.load(c.get_pointer(0, offset)), i)
        return result

    return vector(array, offsets), emit


@_operation
def splat(scalar: Type, width: Type | None = None) -> _Lowering:
    """Broadcast a scalar to a vector of its dtype: `splat(np.float32(0))`, `splat(0.0)`."""
    vector = _make_vector_type(scalar, width)
    return vector(vector.dtype, width or types.none), lambda c: c.broadcast(c.args[0], vector.width)


@_operation
def splat_like(template: Vector, scalar: Type) -> _Lowering:
    """Broadcast a scalar to the dtype and width of `template`."""
    return template(template, template.dtype), lambda c: c.broadcast(c.args[1], template.width)


@_operation
def iota(width: Type | None = None) -> _Lowering:
    """Return the int32 vector 0, 1, 2 and so on."""
    vector = _make_vector_type(types.int32, width)
    return vector(width or types.none), lambda c: make_constant(range(vector.width))


@_operation
def extract_lane(value: Vector, index: Type) -> _Lowering:
    return value.dtype(value, types.int32), lambda c: c.builder.extract_element(*c.args)


def _make_cast(value: Vector, dtype: NumberClass, instruction: str) -> _Lowering:
    result = Vector(dtype.instance_type, value.width)
    signature = result(value, dtype)
    return signature, lambda c: getattr(c.builder, instruction)(c.args[0], c.get_ir_type(result))


@_operation
def convert(value: Vector, dtype: NumberClass) -> _Lowering:
    """Convert each lane, as in `convert(x, np.float64)`. Floats are truncated to integers."""
    result = Vector(dtype.instance_type, value.width)
    is_wider = result.dtype.bitwidth > value.dtype.bitwidth
    if value.is_float:
        instruction = ("fpext" if is_wider else "fptrunc") if result.is_float else "fptosi"
    elif result.is_float:
        instruction = "sitofp" if value.dtype.signed else "uitofp"
    else:
        instruction = ("sext" if value.dtype.signed else "zext") if is_wider else "trunc"
    return _make_cast(value, dtype, instruction)


@_operation
def reinterpret(value: Vector, dtype: NumberClass) -> _Lowering:
    """Bit-cast to a dtype of the same size, as in `reinterpret(x, np.int32)`."""
    return _make_cast(value, dtype, "bitcast")


def _make_elementwise(name: str, *argument_types: Type) -> _Lowering:
    vector = find_vector_type(*argument_types)
    signature = vector(*argument_types)
    return signature, lambda c: c.call_intrinsic(name, vector, *c.promote_arguments(vector))


#: `fma(a, b, c)` is `a * b + c`, fused where the CPU supports it.
fma = _operation(lambda a, b, c: _make_elementwise("llvm.fmuladd.{}", a, b, c))
sqrt = _operation(lambda value: _make_elementwise("llvm.sqrt.{}", value))
absolute = _operation(lambda value: _make_elementwise("llvm.fabs.{}", value))
floor = _operation(lambda value: _make_elementwise("llvm.floor.{}", value))


@_operation
def where(condition: Vector, a: Type, b: Type) -> _Lowering:
    vector = find_vector_type(a, b)
    return vector(condition, a, b), lambda c: c.builder.select(*c.promote_arguments(vector))


def _combine(c: Call, vector: Vector, symbol: str, a: ir.Value, b: ir.Value) -> ir.Value:
    """Add for the symbol "+"; else select `a` where the comparison holds, and `b` elsewhere."""
    if symbol == "+":
        return c.builder.fadd(a, b) if vector.is_float else c.builder.add(a, b)
    return c.builder.select(c.compare(vector, symbol, a, b), a, b)


def _make_extremum(symbol: str, a: Type, b: Type) -> _Lowering:
    vector = find_vector_type(a, b)
    return vector(a, b), lambda c: _combine(c, vector, symbol, *c.promote_arguments(vector))


def _make_reduction(symbol: str, value: Vector) -> _Lowering:
    def emit(c: Call) -> ir.Value:
        partial, width = c.args[0], value.width
        while width := width // 2:
            low, high = (c.shuffle(partial, partial, range(i, i + width)) for i in (0, width))
            partial = _combine(c, value, symbol, low, high)
        return c.builder.extract_element(partial, I32(0))

    return value.dtype(value), emit


#: Where either argument is NaN, these return the second.
minimum = _operation(lambda a, b: _make_extremum("<", a, b))
maximum = _operation(lambda a, b: _make_extremum(">", a, b))
#: The sum and the minimum of the lanes, as a scalar.
reduce_sum = _operation(lambda value: _make_reduction("+", value))
reduce_min = _operation(lambda value: _make_reduction("<", value))


@_operation
def bitmask(condition: Vector) -> _Lowering:
    """Return an integer with bit i set where lane i is true."""
    bits, int64 = ir.IntType(condition.width), ir.IntType(64)
    signature = types.int64(condition)
    return signature, lambda c: c.builder.zext(c.builder.bitcast(c.args[0], bits), int64)


@_operation
def count_trailing_zeros(mask: Type) -> _Lowering:
    """Return the index of the lowest set bit of an integer."""
    return types.int64(types.int64), lambda c: c.builder.cttz(c.args[0], cgutils.false_bit)


@_operation
def transpose(
    source: Array, offset: Type, stride: Type, target: Array, to_offset: Type, to_stride: Type
) -> _Lowering:
    """Copy and transpose a square block that is one register wide."""
    vector = _make_vector_type(source.dtype, None)
    width, half = vector.width, vector.width // 2
    low_lanes = [i // 2 + width * (i % 2) for i in range(width)]

    def emit(c: Call) -> None:
        def get_row_pointer(index: int, row: int) -> ir.Instruction:
            start, step = c.args[index + 1 : index + 3]
            position = c.builder.add(start, c.builder.mul(step, step.type(row)))
            return c.get_pointer(index, position, vector)

        rows = [c.builder.load(get_row_pointer(0, i), align=1) for i in range(width)]
        for _ in range(width.bit_length() - 1):
            rows = [
                c.shuffle(rows[i], rows[i + half], [lane + shift for lane in low_lanes])
                for i in range(half)
                for shift in (0, half)
            ]
        for i, row in enumerate(rows):
            c.builder.store(row, get_row_pointer(3, i), 1)

    return types.none(source, intp, intp, target, intp, intp), emit


@_operation
def add_pairs(a: Vector, b: Vector) -> _Lowering:
    """Add adjacent lanes: the sums of `a` fill the lower half, those of `b` the upper."""

    def emit(c: Call) -> ir.Value:
        even, odd = (c.shuffle(c.args[0], c.args[1], range(i, 2 * a.width, 2)) for i in (0, 1))
        return c.builder.fadd(even, odd)

    return a(a, a), emit


@_operation
def dot_pairs(a: Vector, b: Type) -> _Lowering:
    """Read each int32 as two int16, and return the sum of their two products."""

    def emit(c: Call) -> ir.Value:
        # LLVM matches exactly this pattern to x86's pmaddwd.
        int16, int32 = (ir.VectorType(ir.IntType(bits), 2 * a.width) for bits in (16, 32))
        x, y = (c.builder.sext(c.builder.bitcast(v, int16), int32) for v in c.promote_arguments(a))
        products = c.builder.mul(x, y)
        even, odd = (c.shuffle(products, products, range(i, 2 * a.width, 2)) for i in (0, 1))
        return c.builder.add(even, odd)

    return a(a, b), emit


@_operation
def hide_from_optimizer(counter: Type) -> _Lowering:
    """Hide a loop counter from LLVM, which would unroll a short loop into a slower one."""

    def emit(c: Call) -> ir.Value:
        function_type = ir.FunctionType(c.args[0].type, [c.args[0].type])
        call = c.builder.asm(function_type, "", "=r,0", c.args, side_effect=False)
        call.attributes.add("nounwind")
        return call

    return intp(intp), emit
