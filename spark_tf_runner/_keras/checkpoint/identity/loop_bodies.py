"""Finding the statements of a `for` loop that its training depends on, in the loop's bytecode."""

from __future__ import annotations

import dis
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from spark_tf_runner._keras.checkpoint.identity import bytecode

_ENDS = ("POP_TOP", "STORE_", "RAISE_VARARGS", "POP_JUMP", "FOR_ITER")


class Statement(NamedTuple):
    """A statement, the condition of an `if`, or the head of a `for`.

    Attributes:
        reads, writes: The names of variables.
        guards: The offsets of the instructions that it decides about.
    """

    instructions: list[dis.Instruction]
    code: bytecode.Code
    reads: dict[str, None]
    writes: set[str]
    guards: range


def _containers(code: types.CodeType, instructions: list[dis.Instruction]) -> Iterator[str]:
    """The variables that a statement may change in place, as in `a.append(x)` or `a[i] = x`."""
    named = [bytecode.names_of(code, x) for x in instructions if bytecode.is_of_variables(x)]
    if instructions[-1].opname == "POP_TOP":
        return iter(named[0][:1] if named else ())
    return itertools.chain(*named)


def _statement(code: types.CodeType, instructions: list[dis.Instruction]) -> Statement:
    reads: dict[str, None] = {}
    writes: set[str] = set()
    guards = range(0)
    for each in instructions:
        if bytecode.is_of_variables(each):
            names = bytecode.names_of(code, each)
            # One instruction may store a variable and load another.
            writes.update(names * each.opname.startswith("STORE"))
            reads.update(dict.fromkeys(names * ("LOAD" in each.opname)))
        elif each.opname.startswith(("POP_JUMP", "FOR_ITER")):
            guards = range(each.offset, each.argval)
    part = bytecode.read_part(code, instructions)
    if part.members & bytecode.FILLING or part.operations & {"STORE_SLICE", "STORE_SUBSCR"}:
        writes.update(_containers(code, instructions))
    return Statement(instructions, part, reads, writes, guards)


def _statements(code: types.CodeType, body: Sequence[dis.Instruction]) -> Iterator[Statement]:
    start = 0
    for at, each in enumerate(body, 1):
        stores_next = at < len(body) and body[at].opname.startswith(("STORE", "UNPACK"))
        if at == len(body) or (each.opname.startswith(_ENDS) and not stores_next):
            yield _statement(code, list(body[start:at]))
            start = at


def _skipped_by(statement: Statement, body: Sequence[dis.Instruction]) -> range:
    """The offsets that it leaves out, if it begins with a `break` or a `continue`."""
    first = statement.instructions[0]
    if first.opname == "POP_TOP":  # A `break` drops the loop's iterator.
        return range(body[-1].offset + 1)
    if first.opname not in ("JUMP_BACKWARD", "JUMP_ABSOLUTE"):
        return range(0)
    head = next((each for each in body if each.offset >= first.argval), first)
    return range(first.offset, head.argval if head.opname == "FOR_ITER" else body[-1].offset + 1)


def leading_to(frame: types.FrameType, acts: Callable[[Statement], bool]) -> list[Statement]:
    """Of the frame's next loop: the statements that act, and those that they depend on."""
    rest = [x for x in bytecode.with_effect(frame.f_code) if x.offset > frame.f_lasti]
    head = next((each for each in rest if each.opname == "FOR_ITER"), None)
    body = [each for each in rest if head and head.offset <= each.offset < head.argval]
    statements = list(_statements(frame.f_code, body))
    chosen = list(filter(acts, statements))
    jumps = {each.instructions[0].offset: _skipped_by(each, body) for each in statements}
    while chosen:
        read = {name for each in chosen for name in each.reads}
        offsets = [each.offset for statement in chosen for each in statement.instructions]
        offsets += [at for at, skipped in jumps.items() if any(x in skipped for x in offsets)]
        wider = [
            each
            for each in statements
            if each in chosen or each.writes & read or any(x in each.guards for x in offsets)
        ]
        if len(wider) == len(chosen):
            break
        chosen = wider
    return chosen
