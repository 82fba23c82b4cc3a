"""Single instructions on raw addresses, for kernels, which check the bounds.

numba's cache notices a change only in a kernel's own file. So no logic belongs here, and after a change the cached
kernels in `__pycache__` must be deleted.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

_BYTES = ir.IntType(8).as_pointer()


@intrinsic
def memcpy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        cgutils.raw_memcpy(builder, builder.inttoptr(args[0], _BYTES), builder.inttoptr(args[1], _BYTES), args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


def _prefetcher(locality: int) -> Any:
    @intrinsic
    def prefetch(_: Any, address: Any) -> Any:
        def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
            word = ir.IntType(32)
            signature = ir.FunctionType(ir.VoidType(), [_BYTES, word, word, word])
            function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
            builder.call(function, [builder.inttoptr(args[0], _BYTES), word(0), word(locality), word(1)])

        return types.void(types.int64), generate

    return prefetch


# The second-level cache can wait for several times as many lines at once as the first, and holds a whole batch.
prefetch, prefetch_to_l2 = _prefetcher(3), _prefetcher(2)


@intrinsic
def memset(_: Any, target: Any, byte: Any, size: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(args[0], _BYTES), args[2], builder.trunc(args[1], ir.IntType(8)))

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def call(_: Any, function: Any, address: Any, size: Any, number: Any) -> Any:
    """Call the C function `int function(void *address, size_t size, int number)`, and ignore its result."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        word = ir.IntType(32)
        signature = ir.FunctionType(word, [_BYTES, ir.IntType(64), word])
        arguments = [builder.inttoptr(args[1], _BYTES), args[2], builder.trunc(args[3], word)]
        builder.call(builder.inttoptr(args[0], signature.as_pointer()), arguments)

    return types.void(types.int64, types.int64, types.int64, types.int64), generate


def _loader(bits: int) -> Any:
    @intrinsic
    def load(_: Any, address: Any) -> Any:
        def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
            value = builder.load(builder.inttoptr(args[0], ir.IntType(bits).as_pointer()))
            return builder.sext(value, ir.IntType(64)) if bits < 64 else value

        return types.int64(types.int64), generate

    return load


def _float_loader(kind: Any) -> Any:
    @intrinsic
    def load(_: Any, address: Any) -> Any:
        def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
            return builder.fpext(builder.load(builder.inttoptr(args[0], kind.as_pointer()), align=1), ir.DoubleType())

        return types.float64(types.int64), generate

    return load


int8_at, int32_at, int64_at = _loader(8), _loader(32), _loader(64)
float32_at, float64_at = _float_loader(ir.FloatType()), _float_loader(ir.DoubleType())
