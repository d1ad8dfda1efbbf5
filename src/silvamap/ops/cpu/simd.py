"""SIMD vectors of float32 for numba kernels.

Hand-written because LLVM's auto-vectoriser leaves short, odd-sized loops slow, and compiles slower.

A vector spans one to four registers. The wider ones interleave independent instruction
chains, which doubles the speed of polynomials. Arithmetic broadcasts scalars to vectors.

`load(array, (i, j), count)` reads `count` lanes from that index along the last axis, which must be
contiguous. The other lanes read as 0, and `store` does not write them. `count` defaults to all.
"""

import inspect
import operator
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import config, extending, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import lower_builtin, models, register_model, type_callable

_CONFIGURED_FEATURES = vars(config)["CPU_FEATURES"]
_CPU_FEATURES = get_host_cpu_features() if _CONFIGURED_FEATURES is None else _CONFIGURED_FEATURES
HAS_AVX512 = "+avx512f" in _CPU_FEATURES and "+avx512dq" in _CPU_FEATURES
NARROW_LANES = 16 if HAS_AVX512 else 8
LANES = 2 * NARROW_LANES
TRIPLE_LANES = 3 * NARROW_LANES
WIDE_LANES = 4 * NARROW_LANES

# Kernels call an intrinsic without its first argument, which its annotations cannot express.
intrinsic: Callable[[Any], Any] = extending.intrinsic

_INT = ir.IntType(32)
_FLOAT = ir.FloatType()
_REGISTER = ir.VectorType(_FLOAT, NARROW_LANES)
# LLVM scalarises vectors whose size is not a power of two. Three registers are therefore stored as
# an array, and computed on as four, of which LLVM removes the unused one.
_REGISTER_TRIPLE = ir.ArrayType(_REGISTER, 3)
_ROUND_DOWN = _INT(9)  # the immediate of `vreduceps`: keep no fraction bits, raise no exception
_CURRENT_ROUNDING = _INT(4)


class VectorType(types.Type):
    """The numba type of a vector."""

    def __init__(self, lane_count: int) -> None:
        self.lane_count = lane_count
        super().__init__(f"VectorType({lane_count})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, value_type: VectorType) -> None:
        llvm_type = ir.VectorType(_FLOAT, value_type.lane_count)
        if value_type.lane_count == TRIPLE_LANES:
            llvm_type = _REGISTER_TRIPLE
        super().__init__(manager, value_type, llvm_type)


def _emit_call(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, name), arguments
    )


def broadcast_scalar(builder: Any, scalar: Any, lane_count: int) -> Any:
    undefined = ir.VectorType(scalar.type, lane_count)(ir.Undefined)
    zero_indices = ir.VectorType(_INT, lane_count)(None)
    return builder.shuffle_vector(
        builder.insert_element(undefined, scalar, _INT(0)), undefined, zero_indices
    )


def _concatenate_registers(builder: Any, registers: list[Any]) -> Any:
    """Return the value of the `VectorType` that spans `registers`."""
    if len(registers) == len(_REGISTER_TRIPLE):
        return cgutils.pack_array(builder, registers)
    parts = registers
    while len(parts) > 1:
        lanes = range(2 * parts[0].type.count)
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [shuffle_lanes(builder, low, high, lanes).value for low, high in pairs]
    return parts[0]


def _create_arithmetic_method(
    instruction: str, reflected: bool = False
) -> Callable[..., "VectorValue"]:
    def apply_instruction(self: "VectorValue", other: "VectorValue | float") -> "VectorValue":
        pair = (self.value, self._to_operand(other))[:: -1 if reflected else 1]
        # Allow only fused multiply-adds: the rounding in `exp2` depends on the order of sums.
        return VectorValue(
            self.builder, getattr(self.builder, instruction)(*pair, flags=["contract"])
        )

    return apply_instruction


class VectorValue:
    """A vector in LLVM IR, whose operators emit instructions."""

    def __init__(self, builder: Any, value: Any) -> None:
        if value.type == _REGISTER_TRIPLE:
            registers = cgutils.unpack_tuple(builder, value)
            value = _concatenate_registers(builder, [*registers, _REGISTER(ir.Undefined)])
        self.builder = builder
        self.value = value
        self.lane_count = value.type.count

    __add__ = __radd__ = _create_arithmetic_method("fadd")
    __mul__ = __rmul__ = _create_arithmetic_method("fmul")
    __sub__ = _create_arithmetic_method("fsub")
    __rsub__ = _create_arithmetic_method("fsub", reflected=True)
    __truediv__ = _create_arithmetic_method("fdiv")
    __rtruediv__ = _create_arithmetic_method("fdiv", reflected=True)

    def _to_operand(self, other: "VectorValue | float") -> Any:
        if isinstance(other, VectorValue):
            return other.value
        return broadcast_scalar(self.builder, _FLOAT(other), self.lane_count)

    def apply_intrinsic(self, name: str) -> "VectorValue":
        """Apply the unary LLVM intrinsic `name`, such as `sqrt`."""
        function = f"llvm.{name}.v{self.lane_count}f32"
        return VectorValue(
            self.builder, _emit_call(self.builder, function, self.value.type, self.value)
        )

    def select_where(
        self,
        comparison: str,
        other: "VectorValue | float",
        if_true: "VectorValue | float",
        if_false: "VectorValue | float",
    ) -> "VectorValue":
        """Return `if_true` in the lanes where `self <comparison> other`, else `if_false`."""
        condition = self.builder.fcmp_ordered(comparison, self.value, self._to_operand(other))
        selected = self.builder.select(
            condition, self._to_operand(if_true), self._to_operand(if_false)
        )
        return VectorValue(self.builder, selected)

    def split_registers(self) -> list["VectorValue"]:
        return [
            shuffle_lanes(self.builder, self.value, self.value, range(first, first + NARROW_LANES))
            for first in range(0, self.lane_count, NARROW_LANES)
        ]

    def _apply_avx512(self, instruction: str, operands: list[Any]) -> "VectorValue":
        """Apply an AVX-512 instruction to each register, with the corresponding operand."""
        name = f"llvm.x86.avx512.mask.{instruction}.ps.512"
        unmasked = (_REGISTER(None), ir.IntType(NARROW_LANES)(-1), _CURRENT_ROUNDING)
        results = [
            _emit_call(self.builder, name, _REGISTER, register.value, operand, *unmasked)
            for register, operand in zip(self.split_registers(), operands, strict=True)
        ]
        return VectorValue(self.builder, _concatenate_registers(self.builder, results))

    def subtract_floor(self) -> "VectorValue":
        """Return `self - floor(self)`. Needs AVX-512."""
        return self._apply_avx512("reduce", [_ROUND_DOWN] * (self.lane_count // NARROW_LANES))

    def scale_by(self, exponent: "VectorValue") -> "VectorValue":
        """Return `self * 2 ** floor(exponent)`. Needs AVX-512."""
        return self._apply_avx512("scalef", [part.value for part in exponent.split_registers()])

    def add_to_exponent(self, low_bits: "VectorValue") -> "VectorValue":
        """Multiply by two to the power of the integer in the lowest bits of `low_bits`."""
        builder = self.builder
        integers = ir.VectorType(_INT, self.lane_count)
        mantissa_bits = broadcast_scalar(builder, _INT(23), self.lane_count)
        shifted = builder.shl(builder.bitcast(low_bits.value, integers), mantissa_bits)
        bits = builder.add(builder.bitcast(self.value, integers), shifted)
        return VectorValue(builder, builder.bitcast(bits, self.value.type))


def _create_lowering(function: Callable[..., VectorValue]) -> Callable[..., Any]:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        is_triple = signature.return_type.lane_count == TRIPLE_LANES
        lane_count = WIDE_LANES if is_triple else signature.return_type.lane_count
        operands = [
            value
            if isinstance(value_type, VectorType)
            else broadcast_scalar(
                builder, context.cast(builder, value, value_type, types.float32), lane_count
            )
            for value, value_type in zip(values, signature.args, strict=True)
        ]
        result = function(*(VectorValue(builder, operand) for operand in operands))
        if is_triple:
            return cgutils.pack_array(
                builder, [part.value for part in result.split_registers()[:3]]
            )
        return result.value

    return lower


def _find_vector_type(*value_types: Any) -> Any:
    return next(
        (value_type for value_type in value_types if isinstance(value_type, VectorType)), None
    )


def vectorize_inline(function: Callable[..., VectorValue]) -> Any:
    """Make a function of `VectorValue` arguments callable from kernels. It is always inlined."""

    def infer_type(*value_types: Any) -> Any:
        return _find_vector_type(*value_types) or VectorType(LANES)

    infer_type.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    type_callable(function)(lambda context: infer_type)
    lower_builtin(function, types.VarArg(types.Any))(_create_lowering(function))
    return function


for _name in ("add", "sub", "mul", "truediv"):
    for _operation in (getattr(operator, _name), getattr(operator, f"i{_name}")):
        type_callable(_operation)(lambda context: lambda a, b: _find_vector_type(a, b))
        for _pair in (
            (VectorType, VectorType),
            (VectorType, types.Number),
            (types.Number, VectorType),
        ):
            lower_builtin(_operation, *_pair)(_create_lowering(getattr(operator, _name)))


def _emit_address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, values[0])
    index = cgutils.unpack_tuple(builder, values[1])
    strides = cgutils.unpack_tuple(builder, array.strides)
    address = builder.bitcast(builder.gep(array.data, index[-1:]), cgutils.voidptr_t)
    for axis_index, stride in zip(index[:-1], strides[:-1], strict=True):
        address = builder.gep(address, [builder.mul(axis_index, stride)])
    return builder.bitcast(address, _FLOAT.as_pointer())


def _iter_registers(
    context: Any, builder: Any, signature: Any, values: Any, lane_count: int
) -> Iterator[tuple[Any, Any]]:
    """Yield each register's address and mask, for a call `(array, index, ..., count)`."""
    address = _emit_address(context, builder, signature, values)
    for first in range(0, lane_count, NARROW_LANES):
        mask = None
        if signature.args[-1] == types.intp:
            limit = broadcast_scalar(builder, builder.trunc(values[-1], _INT), NARROW_LANES)
            lanes = limit.type(list(range(first, first + NARROW_LANES)))
            mask = builder.icmp_signed("<", lanes, limit)
        yield builder.bitcast(builder.gep(address, [_INT(first)]), _REGISTER.as_pointer()), mask


def _get_count_type(count: Any) -> Any:
    return types.intp if isinstance(count, types.Integer) else types.Omitted(None)


def _lower_load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    name = f"llvm.masked.load.v{NARROW_LANES}f32.p0"
    lane_count = signature.return_type.lane_count
    registers = [
        builder.load(pointer, align=4)
        if mask is None
        else _emit_call(builder, name, _REGISTER, pointer, _INT(4), mask, _REGISTER(None))
        for pointer, mask in _iter_registers(context, builder, signature, values, lane_count)
    ]
    return _concatenate_registers(builder, registers)


def create_vector_loader(lane_count: int) -> Any:
    """Return an intrinsic `load(array, index, count=None)` of vectors with `lane_count` lanes."""

    @intrinsic
    def load(typing_context: Any, array: Any, index: Any, count: Any = None) -> Any:
        return VectorType(lane_count)(array, index, _get_count_type(count)), _lower_load

    return load


load_narrow = create_vector_loader(NARROW_LANES)
load = create_vector_loader(LANES)
load_wide = create_vector_loader(WIDE_LANES)


@intrinsic
def load_block(
    typing_context: Any, array: Any, index: Any, registers: Any, count: Any = None
) -> Any:
    """Load a vector that spans `len(registers)` registers. A tuple's length is part of its type."""
    vector_type = VectorType(len(registers) * NARROW_LANES)
    return vector_type(array, index, registers, _get_count_type(count)), _lower_load


@intrinsic
def store(typing_context: Any, array: Any, index: Any, value: Any, count: Any = None) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        name = f"llvm.masked.store.v{NARROW_LANES}f32.p0"
        destinations = _iter_registers(context, builder, signature, values, value.lane_count)
        registers = VectorValue(builder, values[2]).split_registers()
        for (pointer, mask), register in zip(destinations, registers, strict=False):
            if mask is None:
                builder.store(register.value, pointer, align=4)
            else:
                _emit_call(builder, name, ir.VoidType(), register.value, pointer, _INT(4), mask)

    return types.void(array, index, value, _get_count_type(count)), lower


@intrinsic
def load_scalar(typing_context: Any, array: Any, index: Any) -> Any:
    """Return `array[index]`, without the check for negative indices."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_emit_address(context, builder, signature, values))

    return types.float32(array, index), lower


@intrinsic
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Prefetch a wide vector into the cache. `index` may be out of bounds."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _emit_address(context, builder, signature, values)
        for offset in (*range(0, WIDE_LANES, 16), WIDE_LANES - 1):  # unaligned: one more line
            line_address = builder.gep(address, [_INT(offset)])
            _emit_call(
                builder, "llvm.prefetch.p0", ir.VoidType(), line_address, _INT(0), _INT(3), _INT(1)
            )

    return types.void(array, index), lower


def _fold_lanes(value: VectorValue) -> VectorValue:
    while (current_count := value.lane_count) > 1:
        halves = range(current_count // 2), range(current_count // 2, current_count)
        low, high = (
            shuffle_lanes(value.builder, value.value, value.value, half) for half in halves
        )
        value = low + high
    return value


@intrinsic
def reduce_sum(typing_context: Any, value: Any) -> Any:
    """Return the sum of the lanes of one, two or four registers."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(_fold_lanes(VectorValue(builder, values[0])).value, _INT(0))

    return None if value.lane_count == TRIPLE_LANES else (types.float32(value), lower)


def shuffle_lanes(builder: Any, a: Any, b: Any, lane_indices: Any) -> VectorValue:
    """Return the lanes `lane_indices` of the concatenation of `a` and `b`."""
    indices = list(lane_indices)
    return VectorValue(
        builder, builder.shuffle_vector(a, b, ir.VectorType(_INT, len(indices))(indices))
    )


@intrinsic
def fold_registers(typing_context: Any, value: Any) -> Any:
    """Return the sum of a vector's registers, as a narrow vector."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        registers = VectorValue(builder, values[0]).split_registers()
        return reduce(operator.add, registers[: value.lane_count // NARROW_LANES]).value

    return VectorType(NARROW_LANES)(value), lower


@vectorize_inline
def fill_vector(value: VectorValue) -> VectorValue:
    """Broadcast a scalar to `LANES` lanes."""
    return value


@vectorize_inline
def zeros_like(value: VectorValue) -> VectorValue:
    return VectorValue(value.builder, value.value.type(None))


@vectorize_inline
def enumerate_lanes(first: VectorValue) -> VectorValue:
    """Return `first`, `first + 1`, ... across the lanes."""
    return first + VectorValue(
        first.builder, first.value.type([float(n) for n in range(first.lane_count)])
    )
