"""The Numba type of SIMD vectors, their code generation, and their operators."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing.templates import AbstractTemplate, Signature, infer_global
from numba.extending import lower_builtin, models, register_model

I32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width, self.is_float = dtype, width, isinstance(dtype, types.Float)
        super().__init__(name=f"Lanes({dtype}x{width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.width))


def make_constant(values: Iterable[int]) -> ir.Constant:
    values = list(values)
    return ir.VectorType(I32, len(values))(values)


def find_vector_type(*argument_types: types.Type) -> Vector:
    """Return the one vector type among `argument_types`."""
    (vector,) = {argument for argument in argument_types if isinstance(argument, Vector)}
    return vector


class Call(NamedTuple):
    """A call that is being lowered to LLVM IR. `index` parameters index `args`."""

    context: BaseContext
    builder: ir.IRBuilder
    signature: Signature
    args: Sequence[ir.Value]

    def get_ir_type(self, vector: Vector) -> ir.VectorType:
        return self.context.get_value_type(vector)

    def get_pointer(
        self, index: int, offset: ir.Value, vector: Vector | None = None
    ) -> ir.Instruction:
        """Return the address of the element, or of the `vector`, at `offset` of an array."""
        context, builder = self.context, self.builder
        array = context.make_array(self.signature.args[index])(context, builder, self.args[index])
        pointer = builder.gep(array.data, [offset])
        return (
            builder.bitcast(pointer, self.get_ir_type(vector).as_pointer()) if vector else pointer
        )

    def shuffle(self, a: ir.Value, b: ir.Value, lanes: Iterable[int]) -> ir.Value:
        return self.builder.shuffle_vector(a, b, make_constant(lanes))

    def broadcast(self, scalar: ir.Value, width: int) -> ir.Value:
        first = self.builder.insert_element(ir.VectorType(scalar.type, width)(None), scalar, I32(0))
        return self.shuffle(first, first, [0] * width)

    def promote_arguments(self, vector: Vector) -> list[ir.Value]:
        """Return the arguments, with each scalar cast and broadcast to `vector`."""
        return [
            value
            if isinstance(cls, Vector)
            else self.broadcast(
                self.context.cast(self.builder, value, cls, vector.dtype), vector.width
            )
            for value, cls in zip(self.args, self.signature.args, strict=True)
        ]

    def make_prefix_mask(self, count: ir.Value, width: int) -> ir.Value:
        limit = self.broadcast(self.builder.trunc(count, I32), width)
        return self.builder.icmp_signed("<", make_constant(range(width)), limit)

    def compare(self, vector: Vector, symbol: str, a: ir.Value, b: ir.Value) -> ir.Value:
        builder = self.builder
        if not vector.is_float:
            return builder.icmp_signed(symbol, a, b)
        return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, a, b)

    def call_intrinsic(
        self, name: str, vector: Vector | None, *values: ir.Value, void: bool = False
    ) -> ir.Value:
        """Call an LLVM intrinsic. `name` has `{}` for the type suffix of `vector`."""
        if vector:
            element = f"{'f' if vector.is_float else 'i'}{vector.dtype.bitwidth}"
            name = name.format(f"v{vector.width}{element}")
        result = self.get_ir_type(vector) if vector and not void else ir.VoidType()
        function_type = ir.FunctionType(result, [value.type for value in values])
        function = cgutils.get_or_insert_function(self.builder.module, function_type, name)
        return self.builder.call(function, values)


def _define_operator(
    function: Callable[..., object], on_floats: str, on_integers: str | None = None
) -> None:
    """Lower an operator to `IRBuilder` methods or, without `on_integers`, to a comparison.

    Lowering it directly avoids a Numba compilation for each use.
    """

    @infer_global(function)
    class Template(AbstractTemplate):
        def generic(self, args: Sequence[types.Type], kws: object) -> Signature | None:
            if len({argument for argument in args if isinstance(argument, Vector)}) != 1:
                return None
            vector = find_vector_type(*args)
            return (Vector(types.boolean, vector.width) if on_integers is None else vector)(*args)

    def lower(*arguments: Any) -> ir.Value:
        call = Call(*arguments)
        vector = find_vector_type(*call.signature.args)
        operands = call.promote_arguments(vector)
        if on_integers is None:
            return call.compare(vector, on_floats, *operands)
        return getattr(call.builder, on_floats if vector.is_float else on_integers)(*operands)

    is_unary = function in (operator.neg, operator.invert)
    binary_patterns = [(Vector, Vector), (Vector, types.Number), (types.Number, Vector)]
    for pattern in [(Vector,)] if is_unary else binary_patterns:
        lower_builtin(function, *pattern)(lower)


for _name, *_instructions in [
    ("add", "fadd", "add"),
    ("sub", "fsub", "sub"),
    ("mul", "fmul", "mul"),
    ("truediv", "fdiv", ""),
    ("and", "", "and_"),
    ("or", "", "or_"),
    ("xor", "", "xor"),
    ("lshift", "", "shl"),
    ("rshift", "", "ashr"),
]:
    _define_operator(getattr(operator, f"__{_name}__"), *_instructions)
    _define_operator(getattr(operator, f"__i{_name}__"), *_instructions)
_define_operator(operator.neg, "fneg", "neg")
_define_operator(operator.invert, "", "not_")
for _name, _symbol in dict(lt="<", le="<=", gt=">", ge=">=", eq="==", ne="!=").items():
    _define_operator(getattr(operator, _name), _symbol)
