"""Read the structure of a pickle without importing or calling anything that it names."""

import pickletools
from dataclasses import dataclass
from typing import Any

_LITERALS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_VALUES = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING"),
    *("BINBYTES", "SHORT_BINBYTES"),
}


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Global:
    name: str


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Call:
    """A call that unpickling would have made."""

    function: str
    arguments: tuple[Any, ...]


class UnknownOpcode(Exception):
    """A valid pickle, but of more than a state dict."""


def load_inert(data: bytes) -> Any:
    """Calls become `Call`, dicts keep only their string keys. Raises ValueError if malformed."""
    machine = _Machine()
    try:
        for opcode, argument, _ in pickletools.genops(data):
            machine.step(opcode.name, argument)
        return machine.stack.pop()
    except (LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError("its instructions do not fit together") from error


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        push = self.stack.append
        match opcode:
            case _ if opcode in _VALUES:
                push(argument)
            case _ if opcode in _LITERALS:
                push(_LITERALS[opcode])
            case "PROTO" | "FRAME" | "STOP" | "BINPERSID":
                pass  # a persistent id stands for itself
            case "MARK":
                self._marks.append(len(self.stack))
            case "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = self.stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = self.stack[-1]
            case "BINGET" | "LONG_BINGET":
                push(self._memo[argument])
            case "EMPTY_TUPLE":
                push(())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                push(tuple(self._pop(int(opcode[-1]))))
            case "TUPLE":
                push(tuple(self._pop_to_mark()))
            case "EMPTY_LIST":
                push([])
            case "APPEND" | "APPENDS":
                items = self._pop(1) if opcode == "APPEND" else self._pop_to_mark()
                self.stack[-1].extend(items)
            case "EMPTY_DICT":
                push({})
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if opcode == "SETITEM" else self._pop_to_mark()
                pairs = zip(items[::2], items[1::2], strict=True)
                self.stack[-1].update((key, value) for key, value in pairs if type(key) is str)
            case "GLOBAL":
                push(Global(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                push(Global(".".join(part[:100] for part in self._pop(2))))
            case "REDUCE" | "NEWOBJ":
                push(_call(*self._pop(2)))
            case "BUILD":
                self._pop(1)  # a state dict's `_metadata`
            case _:
                raise UnknownOpcode(opcode)

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        return self._pop(len(self.stack) - self._marks.pop())


def _call(function: Any, arguments: Any) -> Any:
    if not isinstance(function, Global) or not isinstance(arguments, tuple):
        raise ValueError("it calls something that is not a function")
    return {} if function.name == "collections.OrderedDict" else Call(function.name, arguments)
