"""Computes score, lives and game over from RAM.

The formulas in `games.toml` are compiled to bytecode, which a stack machine runs after each frame.
"""

import ast
from collections.abc import Iterator
from enum import IntEnum

from asyncrl.envs.atari.alu import decode_bcd
from asyncrl.envs.atari.games import Game
from asyncrl.envs.atari.state import GAME_VARIABLES, LIVES
from asyncrl.envs.kernels.jit import jit_function
from asyncrl.envs.kernels.simulator import Record

_CURRENT, _PREVIOUS = range(2)  # rows of `console.variables`

# Opcodes before STORE push one operand. Opcodes from ADD on are binary operators.
Opcode = IntEnum(
    "Opcode",
    "CONSTANT RAM BCD VARIABLE OLD_VARIABLE STORE SELECT "
    "ADD SUB MULT MOD RSHIFT BITAND EQ NOTEQ LT GTE GT AND OR MIN MAX",
)

TABLE_FIELDS = [("bytecode", "i4", (128, 2)), ("bytecode_length", "i8"), ("initial_lives", "i8")]


def fill_tables(tables: Record, game: Game) -> None:
    bytecode = []
    for index, name in enumerate(GAME_VARIABLES):
        formula = ast.parse(f"({getattr(game, name)})", mode="eval").body
        bytecode += [*_compile_node(formula), (Opcode.STORE, index)]
    tables.bytecode[: len(bytecode)] = bytecode
    tables.bytecode_length, tables.initial_lives = len(bytecode), game.initial_lives


def _compile_node(node: ast.expr) -> Iterator[tuple[Opcode, int]]:
    """Yield the (opcode, argument) instructions that push the value of `node`."""
    match node:
        case ast.Constant(int(value)):
            yield Opcode.CONSTANT, value
        case ast.Name(name):
            opcode = Opcode.OLD_VARIABLE if name.startswith("old_") else Opcode.VARIABLE
            yield opcode, GAME_VARIABLES.index(name.removeprefix("old_"))
        case ast.Subscript(ast.Name("ram"), ast.Constant(int(address))):
            yield Opcode.RAM, address & 0x7F
        case ast.Call(ast.Name("bcd"), [*high_addresses, ast.Constant(int(address))]):
            yield Opcode.BCD, address & 0x7F
            if high_addresses:
                yield from _compile_node(ast.Call(ast.Name("bcd"), high_addresses, []))
                yield from [(Opcode.CONSTANT, 100), (Opcode.MULT, 0), (Opcode.ADD, 0)]
        case ast.Call(ast.Name("digits"), [first_digit, *other_digits]):
            yield from _compile_node(first_digit)
            for digit in other_digits:
                yield from [(Opcode.CONSTANT, 10), (Opcode.MULT, 0), *_compile_node(digit)]
                yield Opcode.ADD, 0
        case ast.Call(ast.Name(name), operands):
            yield from _compile_operator(name, operands)
        case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
            yield from _compile_operator(type(operator).__name__, [left, right])
        case ast.BoolOp(operator, operands):
            yield from _compile_operator(type(operator).__name__, operands)
        case ast.IfExp(test, body, orelse):
            yield from [*_compile_node(orelse), *_compile_node(body), *_compile_node(test)]
            yield Opcode.SELECT, 0
        case _:
            raise ValueError(f"unsupported expression in a game's formula: {ast.unparse(node)}")


def _compile_operator(operator: str, operands: list[ast.expr]) -> Iterator[tuple[Opcode, int]]:
    yield from _compile_node(operands[0])
    for operand in operands[1:]:
        yield from [*_compile_node(operand), (Opcode[operator.upper()], 0)]


@jit_function
def reset_variables(console: Record, tables: Record) -> None:
    for index in range(len(GAME_VARIABLES)):
        console.variables[_CURRENT, index] = tables.initial_lives if index == LIVES else 0


@jit_function
def get_variable(console: Record, index: int) -> int:
    return console.variables[_CURRENT, index]


@jit_function
def evaluate_rules(console: Record, tables: Record) -> None:
    """Update `console.variables` from RAM at the end of a frame."""
    for index in range(len(GAME_VARIABLES)):
        console.variables[_PREVIOUS, index] = console.variables[_CURRENT, index]
    stack, top = console.operand_stack, -1
    for pc in range(tables.bytecode_length):
        opcode, argument = tables.bytecode[pc, 0], tables.bytecode[pc, 1]
        if opcode < Opcode.STORE:
            top += 1
            stack[top] = _load_operand(console, opcode, argument)
        elif opcode == Opcode.STORE:
            console.variables[_CURRENT, argument] = stack[top]
            top -= 1
        elif opcode == Opcode.SELECT:
            top -= 2
            stack[top] = stack[top + 1] if stack[top + 2] else stack[top]
        else:
            top -= 1
            stack[top] = _apply_operator(opcode, stack[top], stack[top + 1])


@jit_function
def _load_operand(console: Record, opcode: int, argument: int) -> int:
    if opcode == Opcode.CONSTANT:
        return argument
    if opcode <= Opcode.BCD:
        byte = console.ram[argument] & 0xFF
        return byte if opcode == Opcode.RAM else decode_bcd(byte)
    return console.variables[_CURRENT if opcode == Opcode.VARIABLE else _PREVIOUS, argument]


@jit_function
def _apply_operator(opcode: int, a: int, b: int) -> int:
    if opcode <= Opcode.SUB:
        return a + b if opcode == Opcode.ADD else a - b
    if opcode <= Opcode.MOD:
        return a * b if opcode == Opcode.MULT else a % max(b, 1)
    if opcode <= Opcode.BITAND:
        return a >> b if opcode == Opcode.RSHIFT else a & b
    if opcode <= Opcode.NOTEQ:
        return (a == b) == (opcode == Opcode.EQ)
    if opcode <= Opcode.GT:
        return a > b if opcode == Opcode.GT else (a < b) == (opcode == Opcode.LT)
    if opcode <= Opcode.OR:
        return a != 0 and b != 0 if opcode == Opcode.AND else a | b != 0
    return min(a, b) if opcode == Opcode.MIN else max(a, b)
