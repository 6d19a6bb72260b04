"""Numba intrinsics for LLVM operations that Python cannot express."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_INT64 = ir.IntType(64)


def make_switch(function: Callable, case_count: int) -> Callable:
    """Return an intrinsic `switch(case, arguments)` that calls `function(case, *arguments)`.

    It compiles to a jump table with one call for each constant `case` in [0, case_count), so that
    LLVM can specialize an inlined `function` for each case.
    """

    @intrinsic
    def switch(typing_context: Any, case: Any, arguments: Any) -> Any:
        callee_type = typing_context.resolve_value_type(function)
        signature = callee_type.get_call_type(typing_context, (types.int64, *arguments), {})

        def codegen(context: Any, builder: Any, _: Any, values: Any) -> None:
            emit_call = context.get_function(callee_type, signature)
            argument_values = cgutils.unpack_tuple(builder, values[1])
            exit_block = builder.append_basic_block()
            instruction = builder.switch(values[0], exit_block)
            for constant in map(_INT64, range(case_count)):
                builder.position_at_end(builder.append_basic_block())
                instruction.add_case(constant, builder.block)
                emit_call(builder, [constant, *argument_values])
                builder.branch(exit_block)
            builder.position_at_end(exit_block)

        return types.void(types.int64, arguments), codegen

    return switch


@intrinsic
def copy_to_stack(_: Any, record: Any) -> Any:
    """Return a copy of `record`, whose size must be a multiple of 8, in the caller's stack frame.

    LLVM promotes the copy to registers if every function that receives it is inlined.
    """

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        stack_slot = cgutils.alloca_once(builder, ir.ArrayType(_INT64, record.size // 8))
        source_pointer = builder.bitcast(values[0], stack_slot.type)
        builder.store(builder.load(source_pointer), stack_slot)
        return builder.bitcast(stack_slot, values[0].type)

    return None if record.size % 8 else (record(record), codegen)


@intrinsic
def copy_record(_: Any, target: Any, source: Any) -> Any:
    """Copy `source` to `target` in a loop over 64-bit words.

    An assignment would compile to one instruction per byte.
    """

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> None:
        target_words, source_words = (builder.bitcast(v, _INT64.as_pointer()) for v in values)
        with cgutils.for_range(builder, _INT64(target.size // 8)) as loop:
            word = builder.load(builder.gep(source_words, [loop.index]))
            builder.store(word, builder.gep(target_words, [loop.index]))

    return None if target != source or target.size % 8 else (types.void(target, source), codegen)


@intrinsic
def count_trailing_zeros(_: Any, word: Any) -> Any:
    """Return the index of the lowest set bit of `word`, or 64 if it is 0."""

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.cttz(values[0], cgutils.false_bit)

    return types.int64(types.int64), codegen


@intrinsic
def likely(_: Any, condition: Any) -> Any:
    """Return `condition`, with a branch prediction hint that it is true."""

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        bool_type = ir.IntType(1)
        function_type = ir.FunctionType(bool_type, [bool_type, bool_type])
        expect = cgutils.get_or_insert_function(builder.module, function_type, "llvm.expect.i1")
        return builder.call(expect, [values[0], cgutils.true_bit])

    return types.boolean(types.boolean), codegen


@intrinsic
def disable_inlining(_: Any) -> Any:
    """Add the `noinline` attribute to the calling function."""

    def codegen(context: Any, builder: Any, *_: Any) -> None:
        builder.function.attributes.add("noinline")

    return types.void(), codegen
