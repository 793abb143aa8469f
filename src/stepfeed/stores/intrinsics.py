"""Memory by address, for kernels. Nothing here checks a bound.

- `load(address, index, dtype)` is `array[index]` as an int64, aligned or not.
- `store(address, index, value)` is `array[index] = value`, in an array of int64.
- `widen_one(address, kind, out, twin)` copies an integer to the int64 at two addresses. `kind` is
  its size in bytes, negative when it is signed. `widen_block` copies `BLOCK` of them, as a vector.
- `select(condition, a, b)` is `a if condition else b`, which LLVM must not turn into a branch.
- `prefetch(address)` asks the processor for a cache line, and is harmless at any address.
"""

from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

BLOCK = 8


def _item(context: Any, builder: Any, address: Any, index: Any, kind: Any) -> Any:
    array = builder.inttoptr(address, context.get_value_type(kind).as_pointer())
    return builder.gep(array, [index])


def _load(typing_context: Any, address: Any, index: Any, dtype: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        item = _item(context, builder, arguments[0], arguments[1], dtype.dtype)
        return context.cast(builder, builder.load(item, align=1), dtype.dtype, types.int64)

    return types.int64(types.int64, types.int64, dtype), generate


def _store(typing_context: Any, address: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        item = _item(context, builder, arguments[0], arguments[1], types.int64)
        builder.store(arguments[2], item)

    return types.void(types.int64, types.int64, types.int64), generate


def _widen(lanes: int) -> Any:
    def typed(typing_context: Any, address: Any, kind: Any, out: Any, twin: Any) -> Any:
        return types.void(*[types.int64] * 4), generate

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, kind, *outs = arguments
        wide, done = ir.VectorType(ir.IntType(64), lanes), builder.append_basic_block()
        switch = builder.switch(kind, done)
        for size in (1, -1, 2, -2, 4, -4, 8, -8):
            switch.add_case(size, case := builder.append_basic_block())
            builder.position_at_end(case)
            narrow = ir.VectorType(ir.IntType(8 * abs(size)), lanes)
            items = builder.load(builder.inttoptr(address, narrow.as_pointer()), align=1)
            items = (builder.sext if size < 0 else builder.zext)(items, wide)
            for out in outs:
                builder.store(items, builder.inttoptr(out, wide.as_pointer()), align=8)
            builder.branch(done)
        builder.position_at_end(done)

    return intrinsic(typed)


def _select(typing_context: Any, condition: Any, chosen: Any, other: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = builder.select(*arguments)
        value.set_metadata("unpredictable", builder.module.add_metadata([]))
        return value

    return types.int64(types.boolean, types.int64, types.int64), generate


def _prefetch(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, flag = cgutils.voidptr_t, ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, to_keep, of_data = flag(0), flag(3), flag(1)
        line = builder.inttoptr(arguments[0], pointer)
        builder.call(function, [line, for_reading, to_keep, of_data])

    return types.void(types.int64), generate


load: Any = intrinsic(_load)
store: Any = intrinsic(_store)
widen_one, widen_block = _widen(1), _widen(BLOCK)
select: Any = intrinsic(_select)
prefetch: Any = intrinsic(_prefetch)
