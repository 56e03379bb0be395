"""Runs of a row's numbers in vector registers, for Numba kernels.

Numba's own loops check their length and their arrays' overlap before they vectorise, and add up in memory.
On rows of 32 or 64 numbers, that takes several times as long as the arithmetic. A kernel instead walks a row
with `for column in range(0, width, RUN)`, and computes on whole runs with + - and *.

Arrays are as `elements.as_array` gives them, with two axes, and no gaps within a row.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

RUN = 32
PREFETCH_DISTANCE = 8
"""How many rows ahead of the current one a kernel prefetches."""

_CACHE_LINE = 64
_INDEX = ir.IntType(32)
_SCALARS = {types.float32: ir.FloatType(), types.float64: ir.DoubleType(), types.uint16: ir.IntType(16)}
_SUFFIXES = {"float": "f32", "double": "f64", "i16": "i16"}
_FLAGS = ("contract",)


class _Run(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = types.float64 if dtype == types.float64 else types.float32
        self.vector = ir.VectorType(_SCALARS[self.dtype], RUN)
        super().__init__(f"Run({self.dtype})")


register_model(_Run)(lambda manager, run: models.PrimitiveModel(manager, run, run.vector))


@intrinsic
def load(typing: Any, array: Any, row: Any, column: Any) -> Any:
    """`array[row, column : column + RUN]`, with zeros past the row's end. bf16 becomes fp32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = _Place(context, builder, signature, arguments)
        result = cgutils.alloca_once(builder, place.vector)
        with builder.if_else(place.is_whole, likely=True) as (whole, partial):
            with whole:
                builder.store(builder.load(place.pointer, align=1), result)
            with partial:
                builder.store(place.masked("load", place.vector, after=[place.vector(None)]), result)
        if array.dtype != types.uint16:
            return builder.load(result)
        bits = builder.zext(builder.load(result), ir.VectorType(_INDEX, RUN))
        return builder.bitcast(builder.shl(bits, bits.type([16] * RUN)), signature.return_type.vector)

    return _Run(array.dtype)(array, types.intp, types.intp), generate


@intrinsic
def store(typing: Any, array: Any, row: Any, column: Any, run: Any) -> Any:
    """The reverse of `load`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        place, values = _Place(context, builder, signature, arguments), arguments[3]
        if array.dtype == types.uint16:
            bits = builder.bitcast(values, ir.VectorType(_INDEX, RUN))
            rounded = builder.lshr(builder.add(bits, bits.type([0x8000] * RUN)), bits.type([16] * RUN))
            values = builder.trunc(rounded, place.vector)
        elif run.vector != place.vector:
            values = (builder.fpext if array.dtype == types.float64 else builder.fptrunc)(
                values, place.vector
            )
        with builder.if_else(place.is_whole, likely=True) as (whole, partial):
            with whole:
                builder.store(values, place.pointer, align=1)
            with partial:
                place.masked("store", ir.VoidType(), before=[values])

    return types.void(array, types.intp, types.intp, run), generate


@intrinsic
def zeros(typing: Any, array: Any) -> Any:
    """A run of the kind that `array` gives."""
    return _Run(array.dtype)(array), lambda context, builder, signature, _: signature.return_type.vector(None)


@intrinsic
def total(typing: Any, run: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        [values], width = arguments, RUN
        while width := width // 2:
            low, high = (_pick(builder, values, range(start, start + width)) for start in (0, width))
            values = builder.fadd(low, high)
        return builder.extract_element(values, _INDEX(0))

    return run.dtype(run), generate


@intrinsic
def where_positive(typing: Any, signs: Any, run: Any) -> Any:
    """`run`, but 0 where `signs` is at most 0. So NaN passes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        zero = run.vector(None)
        return builder.select(builder.fcmp_ordered("<=", arguments[0], zero), zero, arguments[1])

    return run(signs, run), generate


@intrinsic
def prefetch_columns(typing: Any, array: Any, row: Any, column: Any, column_count: Any) -> Any:
    """Start loading `array[row, column : column + column_count]`. An invalid address is harmless."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        view = context.make_array(array)(context, builder, arguments[0])
        row_stride, column_stride = cgutils.unpack_tuple(builder, view.strides)
        pointer = ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, _INDEX, _INDEX, _INDEX])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        for_reading, into_every_cache, as_data = _INDEX(0), _INDEX(3), _INDEX(1)
        start = builder.add(builder.mul(arguments[1], row_stride), builder.mul(arguments[2], column_stride))
        end = builder.add(start, builder.mul(arguments[3], column_stride))
        with cgutils.for_range_slice(builder, start, end, start.type(_CACHE_LINE)) as (offset, _):
            address = cgutils.pointer_add(builder, view.data, offset, pointer)
            builder.call(function, [address, for_reading, into_every_cache, as_data])

    return types.void(array, types.intp, types.intp, types.intp), generate


@njit(inline="always")
def prefetch(array: Any, row: int) -> None:
    """Start loading a whole row."""
    prefetch_columns(array, row, 0, array.shape[1])


class _Place:
    """Where a run is, from the first three arguments of `load` or `store`."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind, (array, row, column, *_), self._builder = signature.args[0], arguments, builder
        view = context.make_array(kind)(context, builder, array)
        self.vector = ir.VectorType(_SCALARS[kind.dtype], RUN)
        offset = builder.mul(row, builder.extract_value(view.strides, 0))
        self.pointer = cgutils.pointer_add(
            builder, builder.gep(view.data, [column]), offset, self.vector.as_pointer()
        )
        self._left = builder.sub(builder.extract_value(view.shape, 1), column)
        self.is_whole = builder.icmp_signed(">=", self._left, self._left.type(RUN))

    def masked(self, verb: str, result: Any, before: Any = (), after: Any = ()) -> Any:
        builder, places = self._builder, ir.VectorType(_INDEX, RUN)(list(range(RUN)))
        mask = builder.icmp_signed("<", places, _repeated(builder, builder.trunc(self._left, _INDEX)))
        arguments = [*before, self.pointer, _INDEX(1), mask, *after]
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        name = f"llvm.masked.{verb}.v{RUN}{_SUFFIXES[str(self.vector.element)]}.p0"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _pick(builder: Any, values: Any, places: Any) -> Any:
    return builder.shuffle_vector(values, values, ir.VectorType(_INDEX, len(places))(list(places)))


def _repeated(builder: Any, number: Any) -> Any:
    return _pick(
        builder, builder.insert_element(ir.VectorType(number.type, 1)(None), number, _INDEX(0)), [0] * RUN
    )


def _define(operators: tuple[Callable[..., Any], ...], instruction: str) -> None:
    """Between two runs, or a run and a number."""

    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        run = left if isinstance(left, _Run) else right

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            runs = [
                value if kind == run else _repeated(builder, context.cast(builder, value, kind, run.dtype))
                for value, kind in zip(arguments, signature.args, strict=True)
            ]
            return getattr(builder, instruction)(*runs, flags=_FLAGS)

        return run(left, right), generate

    def choose(left: Any, right: Any) -> Any:
        if isinstance(left, _Run) or isinstance(right, _Run):
            return lambda left, right: apply(left, right)
        return None

    for each in operators:
        overload(each, strict=False)(choose)


_define((operator.add, operator.iadd), "fadd")
_define((operator.sub, operator.isub), "fsub")
_define((operator.mul, operator.imul), "fmul")
