"""What a Python function does, read from its bytecode, since a worker may not have its source.

Comments, line numbers, the names of variables, and statements that only print do not count.
"""

from __future__ import annotations

import bisect
import dis
import functools
import inspect
import itertools
import types
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

# Calls with which code changes a model, its training, or the random numbers that come next.
CHANGING = frozenset(
    """adapt apply apply_gradients assign assign_add assign_sub batch_set_value build choice compile
    fit insert_or_assign load_own_variables load_weights minimize normal permutation
    randint random reset_from_seed reset_state reset_states restore sample scatter_add
    scatter_nd_update scatter_update seed set_random_seed set_seed set_value set_vocabulary
    set_weights shuffle train_on_batch train_step training uniform""".split()  # noqa: SIM905
)
# Methods that change a list, a dict or a set.
FILLING = frozenset(
    {"add", "append", "clear", "extend", "insert", "pop", "remove", "sort", "update"}
)
_PRINTING = frozenset({"print", "debug", "info", "warning"})
_WITHOUT_EFFECT = frozenset(
    {"COPY_FREE_VARS", "EXTENDED_ARG", "MAKE_CELL", "NOP", "PRECALL", "PUSH_NULL", "RESUME"}
)
_OF_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR", "LOAD_SUPER_ATTR")
_OF_GLOBALS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")


@dataclass
class Code:
    """A function's code, with the functions that are defined in it.

    Attributes:
        outside: The globals and the variables of enclosing functions that it uses, in that order.
        words: The names of all its variables, attributes and keyword arguments.
        members: Only those of the attributes and keyword arguments.
        assigned: The attributes that it sets on other objects than its first argument.
        operations: The kinds of its instructions.
        uses_last_parameter: Whether it does. A hook of a callback gets the logs there.
    """

    digest: int = 0
    outside: dict[str, None] = field(default_factory=dict)
    words: set[str] = field(default_factory=set)
    members: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)
    operations: set[str] = field(default_factory=set)
    uses_last_parameter: bool = False


def names_of(code: types.CodeType, each: dis.Instruction) -> tuple[str, ...]:
    """An instruction may name two variables, or all the keyword arguments of a call."""
    value = code.co_consts[each.arg or 0] if each.opcode in dis.hasconst else each.argval
    if each.opcode in dis.hasconst and not isinstance(value, tuple):
        return ()
    return tuple(x for x in (value if isinstance(value, tuple) else [value]) if isinstance(x, str))


def _prints(instructions: Sequence[dis.Instruction], at: int) -> bool:
    first, *second = instructions[at : at + 2]
    if first.opname == "LOAD_GLOBAL" and first.argval == "print":
        return True
    is_method = any(x.opname in _OF_ATTRIBUTES[:2] and x.argval in _PRINTING for x in second)
    return is_method and first.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")


def with_effect(code: types.CodeType) -> Iterator[dis.Instruction]:
    instructions = [x for x in dis.get_instructions(code) if x.opname not in _WITHOUT_EFFECT]
    at = 0
    while at < len(instructions):
        if _prints(instructions, at):
            rest = itertools.islice(instructions, at, None)
            call = list(itertools.takewhile(lambda x: x.opname != "POP_TOP", rest))
            is_statement = at + len(call) < len(instructions) and call[-1].opname.startswith("CALL")
            does_more = any(
                x.opname.startswith(("STORE", "RETURN"))
                or {*CHANGING, "next"} & {*names_of(code, x)}
                for x in call
            )
            if is_statement and not does_more:
                at += len(call) + 1
                continue
        yield instructions[at]
        at += 1


def _assigned(code: types.CodeType, instructions: Sequence[dis.Instruction]) -> set[str]:
    """`self.count += 1` loads `self` once, and copies it."""
    own, first = [], code.co_varnames[:1] if code.co_argcount else None
    for before, one, after in zip(instructions, instructions[1:], instructions[2:], strict=False):
        is_variable = before.opcode in (*dis.haslocal, *dis.hasfree)
        if is_variable and names_of(code, before)[-1:] == first:
            own += [one.argval] * (one.opname == "STORE_ATTR")
            own += [after.argval] * (one.opname in ("COPY", "DUP_TOP"))
    stored = [each.argval for each in instructions if each.opname == "STORE_ATTR"]
    return {name for name in stored if stored.count(name) > own.count(name)}


def is_of_variables(each: dis.Instruction) -> bool:
    return each.opname in _OF_GLOBALS or each.opcode in (*dis.haslocal, *dis.hasfree)


def _add(
    code: types.CodeType,
    instructions: Sequence[dis.Instruction],
    free: Sequence[str],
    numbers: dict[str, int],
    found: Code,
) -> None:
    offsets = [each.offset for each in instructions]
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    found.assigned |= _assigned(code, instructions)
    for each in instructions:
        names, operation = names_of(code, each), each.opname
        found.words.update(names)
        is_member = operation in _OF_ATTRIBUTES or each.opcode in dis.hasconst
        found.members.update(names * is_member)
        found.operations.add(operation)
        argument: object = each.argval
        if each.opcode in dis.hasconst:
            argument = code.co_consts[each.arg or 0]
            if isinstance(argument, types.CodeType):
                _add(argument, list(with_effect(argument)), free, numbers, found)
                argument = None
            elif isinstance(argument, frozenset):
                argument = sorted(map(repr, argument))
        elif each.opcode in (*dis.hasjrel, *dis.hasjabs):
            argument = bisect.bisect_left(offsets, each.argval)
        elif is_of_variables(each):
            found.outside.update({x: None for x in names if operation in _OF_GLOBALS or x in free})
            argument = [
                -1 - parameters.index(x) if x in parameters else numbers.setdefault(x, len(numbers))
                for x in names
            ]
            # A variable becomes a cell as soon as an inner function prints it.
            operation = operation.partition("_")[0]
        elif operation in _OF_ATTRIBUTES[:2]:
            operation = "LOAD_ATTR"
        found.digest = zlib.crc32(f"{operation} {argument!r}".encode(), found.digest)


def read_part(code: types.CodeType, instructions: Sequence[dis.Instruction]) -> Code:
    found = Code()
    _add(code, instructions, code.co_freevars, {}, found)
    positional, star, stars = inspect.getargs(code)
    found.uses_last_parameter = not found.words.isdisjoint(
        filter(None, [*positional[-1:], star, stars])
    )
    return found


@functools.lru_cache(maxsize=4096)
def read(code: types.CodeType) -> Code:
    return read_part(code, list(with_effect(code)))
