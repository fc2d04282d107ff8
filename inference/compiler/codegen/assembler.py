"""LLVM IR as text: functions, loops, addresses, and vectors that hold one chain in each lane."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

import numpy as np

INTEGERS = {"uint8": "i8", "int8": "i8", "int16": "i16", "int32": "i32", "int64": "i64"}
SCALARS = {"float32": "float", "float64": "double", "bool": "i1", **INTEGERS}
BYTES = {"float32": 4, "float64": 8}


@dataclass(frozen=True)
class Index:
    """An integer: a constant, plus multiples of values known only at run time."""

    constant: int = 0
    terms: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, name: str) -> Index:
        return cls(0, ((name, 1),))

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.constant + other, self.terms)
        terms = dict(self.terms)
        for name, factor in other.terms:
            terms[name] = terms.get(name, 0) + factor
        return Index(self.constant + other.constant, tuple(t for t in terms.items() if t[1]))

    def __mul__(self, factor: int) -> Index:
        terms = tuple((name, factor * own) for name, own in self.terms if factor)
        return Index(self.constant * factor, terms)


class Module:
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.names = count()
        self.definitions: dict[str, str] = {}

    def vector(self, dtype: str) -> str:
        return f"<{self.lanes} x {SCALARS[dtype]}>"

    @contextmanager
    def function(
        self, name: str, parameters: Sequence[str], returns: str = "void"
    ) -> Iterator[Code]:
        code = Code(self)
        yield code
        if returns == "void":
            code.do("ret void")
        head = f"define {returns} @{name}({', '.join(parameters)}) nounwind {{"
        self.definitions[name] = "\n".join([head, *code.prelude, *code.lines, "}"])

    def text(self) -> str:
        return "\n".join(self.definitions.values())


class Code:
    """The body of one function."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.prelude, self.lines, self.block = ["entry:"], list[str](), "entry"
        self._known, self._at_entry = dict[str, str](), dict[str, str]()

    def name(self, prefix: str = "%v") -> str:
        return f"{prefix}{next(self.module.names)}"

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def value(self, instruction: str) -> str:
        name = self.name()
        self.lines.append(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        """An instruction without effects, emitted once wherever an earlier copy is in reach."""
        if instruction not in self._known:
            self._known[instruction] = self.value(instruction)
        return self._known[instruction]

    def at_entry(self, instruction: str) -> str:
        if instruction not in self._at_entry:
            self._at_entry[instruction] = name = self.name()
            self.prelude.append(f"{name} = {instruction}")
        return self._at_entry[instruction]

    def slot(self, kind: str) -> str:
        """A variable, which LLVM keeps in a register."""
        name = self.name()
        self.prelude.append(f"{name} = alloca {kind}")
        return name

    def label(self, name: str) -> None:
        self.lines.append(f"{name}:")
        self.block = name

    @contextmanager
    def _scope(self) -> Iterator[None]:
        outside = self._known
        self._known = dict(outside)
        yield
        self._known = outside

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        then, after = self.name("then"), self.name("after")
        self.do(f"br i1 {condition}, label %{then}, label %{after}")
        self.label(then)
        with self._scope():
            yield
        self.do(f"br label %{after}")
        self.label(after)

    @contextmanager
    def repeat(self, goes_on: Callable[[], str]) -> Iterator[None]:
        """Run the body, and again for as long as the condition holds."""
        body, after = self.name("repeat"), self.name("after")
        self.do(f"br label %{body}")
        self.label(body)
        with self._scope():
            yield
            self.do(f"br i1 {goes_on()}, label %{body}, label %{after}")
        self.label(after)

    @contextmanager
    def loop(
        self,
        stop: int | str,
        start: int | str = 0,
        step: int = 1,
        only_while: Callable[[], str] | None = None,
    ) -> Iterator[str]:
        """A loop of at least one pass."""

        def goes_on() -> str:
            has_more = self.value(f"icmp slt i64 {following}, {stop}")
            return self.value(f"and i1 {has_more}, {only_while()}") if only_while else has_more

        counter = self.slot("i64")
        self.do(f"store i64 {start}, ptr {counter}")
        with self.repeat(goes_on):
            current = self.value(f"load i64, ptr {counter}")
            yield current
            following = self.value(f"add nuw nsw i64 {current}, {step}")
            self.do(f"store i64 {following}, ptr {counter}")

    def each(self, stop: int | str, unroll: int = 1) -> Iterator[Index]:
        """The body of a `for` over this becomes a loop, or is written out if that is short."""
        if isinstance(stop, int) and stop <= unroll:
            yield from map(Index, range(stop))
        else:
            with self.loop(stop) as i:
                yield Index.of(i)

    def address(self, pointer: str, offset: Index) -> str:
        for name, factor in offset.terms:
            moved = self.pure(f"mul nsw i64 {name}, {factor}")
            pointer = self.pure(f"getelementptr i8, ptr {pointer}, i64 {moved}")
        if offset.constant:
            pointer = self.value(f"getelementptr i8, ptr {pointer}, i64 {offset.constant}")
        return pointer

    def number(self, index: Index) -> str:
        result = str(index.constant)
        for name, factor in index.terms:
            result = self.pure(f"add i64 {result}, {self.pure(f'mul nsw i64 {name}, {factor}')}")
        return result

    def call(self, name: str, returns: str, args: Sequence[tuple[str, str]]) -> str:
        """Call a pure function; one that is not in this module is LLVM's or the C library's."""
        kinds = ", ".join(kind for kind, _ in args)
        self.module.definitions.setdefault(name, f"declare {returns} @{name}({kinds})")
        return self.pure(f"call {returns} @{name}({', '.join(map(' '.join, args))})")

    def interleaved(self, function: Callable[[Vec], Vec], args: Sequence[Vec]) -> list[Vec]:
        """A branch-free function of each argument, with the instructions taking turns.

        One long chain of dependent instructions would leave most of the processor idle.
        """
        lines, results, threads = self.lines, [], []
        for x in args:
            self.lines = []
            with self._scope():
                results.append(function(x))
            threads.append(self.lines)
        self.lines = lines
        lines.extend(line for turn in zip(*threads, strict=True) for line in turn)
        return results

    def least(self, a: str, b: int | str) -> str:
        return self.call("llvm.smin.i64", "i64", [("i64", a), ("i64", str(b))])

    def constant(self, number: float, dtype: str) -> Vec:
        if dtype in BYTES:
            if dtype == "float32":
                with np.errstate(over="ignore"):
                    number = float(np.float32(number))
            text = "0x" + struct.pack(">d", number).hex()
        else:
            text = str(int(number))
        return Vec(self, f"splat ({SCALARS[dtype]} {text})", dtype)

    def load(self, pointer: str, dtype: str) -> Vec:
        return Vec(
            self, self.value(f"load {self.module.vector(dtype)}, ptr {pointer}, align 16"), dtype
        )

    def broadcast(self, pointer: str, dtype: str) -> Vec:
        scalar, kind = SCALARS[dtype], self.module.vector(dtype)
        number = self.value(f"load {scalar}, ptr {pointer}")
        first = self.value(f"insertelement {kind} poison, {scalar} {number}, i32 0")
        mask = f"{self.module.vector('int32')} zeroinitializer"
        return Vec(self, self.value(f"shufflevector {kind} {first}, {kind} poison, {mask}"), dtype)


class Vec:
    """One number for each lane, with arithmetic that emits its own instructions."""

    __slots__ = ("code", "dtype", "name")

    def __init__(self, code: Code, name: str, dtype: str) -> None:
        self.code, self.name, self.dtype = code, name, dtype

    @property
    def kind(self) -> str:
        return self.code.module.vector(self.dtype)

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    def like(self, other: Vec | float) -> Vec:
        return other if isinstance(other, Vec) else self.code.constant(other, self.dtype)

    def binary(self, instruction: str, other: Vec | float, dtype: str | None = None) -> Vec:
        name = self.code.pure(f"{instruction} {self}, {self.like(other).name}")
        return Vec(self.code, name, dtype or self.dtype)

    def _arithmetic(self, op: str, other: Vec | float) -> Vec:
        return self.binary(f"f{op} contract" if self.dtype in BYTES else op, other)

    def __add__(self, other: Vec | float) -> Vec:
        return self._arithmetic("add", other)

    def __sub__(self, other: Vec | float) -> Vec:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Vec | float) -> Vec:
        return self._arithmetic("mul", other)

    def __truediv__(self, other: Vec | float) -> Vec:
        return self.binary("fdiv", other)

    def __rsub__(self, other: float) -> Vec:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Vec:
        return self.like(other) / self

    def __neg__(self) -> Vec:
        return Vec(self.code, self.code.pure(f"fneg {self}"), self.dtype)

    def __abs__(self) -> Vec:
        return self.intrinsic("fabs")

    def __and__(self, other: Vec | float) -> Vec:
        return self.binary("and", other)

    def __or__(self, other: Vec | float) -> Vec:
        return self.binary("or", other)

    def __lt__(self, other: Vec | float) -> Vec:
        return self.compare("olt", other)

    def __gt__(self, other: Vec | float) -> Vec:
        return self.compare("ogt", other)

    def compare(self, predicate: str, other: Vec | float) -> Vec:
        return self.binary(f"fcmp {predicate}", other, "bool")

    def intrinsic(self, name: str, *others: Vec) -> Vec:
        name = f"llvm.{name}.v{self.code.module.lanes}f{8 * BYTES[self.dtype]}"
        args = [(x.kind, x.name) for x in (self, *others)]
        return Vec(self.code, self.code.call(name, self.kind, args), self.dtype)

    def convert(self, instruction: str, dtype: str) -> Vec:
        name = self.code.pure(f"{instruction} {self} to {self.code.module.vector(dtype)}")
        return Vec(self.code, name, dtype)

    def to(self, dtype: str) -> Vec:
        if dtype == self.dtype:
            return self
        if self.dtype in INTEGERS:
            return self.convert("uitofp" if self.dtype == "uint8" else "sitofp", "float64").to(
                dtype
            )
        if dtype == "bool":
            return self.compare("une", 0)
        if self.dtype == "bool":
            return select(self, self.code.constant(1, dtype), 0)
        return self.convert("fpext" if dtype == "float64" else "fptrunc", dtype)

    def in_any_lane(self) -> str:
        bits = f"i{self.code.module.lanes}"
        return self.code.value(f"icmp ne {bits} {self.code.value(f'bitcast {self} to {bits}')}, 0")

    def store(self, pointer: str) -> None:
        self.code.do(f"store {self}, ptr {pointer}, align 16")


def select(mask: Vec, chosen: Vec | float, other: Vec | float) -> Vec:
    model = chosen if isinstance(chosen, Vec) else other
    assert isinstance(model, Vec)
    name = mask.code.pure(f"select {mask}, {model.like(chosen)}, {model.like(other)}")
    return Vec(mask.code, name, model.dtype)
