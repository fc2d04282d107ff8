"""The native loop that runs a step's stages. It is the same for every model and sampler.

The state and the noise lie in one port, with a chain in each lane. Tables of int64 say where.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .assembler import BYTES, SCALARS, Code, Index, Module


class Transfer(NamedTuple):
    """A field in the port, and a matrix outside it that has a row for each chain, or each draw."""

    offset: int
    length: int
    item_bytes: int
    matrix: int


class Call(NamedTuple):
    """`function(first, second, third, work, table)`, whose three ports are given as offsets.

    With `flags`, `second` holds so many vectors of them, and the function runs for each until one
    is false in all the lanes. Each time `second` moves on by a vector, and `third` by `row_bytes`.
    """

    function: int
    table: int
    first: int = 0
    second: int = 0
    third: int = 0
    flags: int = 0
    row_bytes: int = 0
    gradients: int = 0


TABLES = ("calls", "inputs", "outputs", "noise", "records")  # each is a count, and then its rows
POINTERS = (*TABLES, "progress", "halt", "port", "work")  # progress counts draws, then gradients
COUNTS = ("start", "stop", "draws", "before", "thin", "kept", "finished")


def _add(code: Code, slot: str, amount: int | str) -> str:
    total = code.value(f"add i64 {code.value(f'load i64, ptr {slot}')}, {amount}")
    code.do(f"store i64 {total}, ptr {slot}")
    return total


def _moved(code: Code, pointer: str, count: str, size: int | str = 1) -> str:
    return code.value(
        f"getelementptr i8, ptr {pointer}, i64 {code.value(f'mul i64 {count}, {size}')}"
    )


def _rows(code: Code, table: str, kind: Any) -> Iterator[Any]:
    """A loop over a table, whose rows are named tuples of this kind."""
    count, width = code.value(f"load i64, ptr {table}"), len(kind._fields)
    with code.when(code.value(f"icmp sgt i64 {count}, 0")), code.loop(count) as row:
        places = (code.address(table, (Index.of(row) * width + k + 1) * 8) for k in range(width))
        yield kind(*(code.value(f"load i64, ptr {place}") for place in places))


def _write_transfer(module: Module) -> None:
    """Copies the fields of a table between one lane and one row of their matrices."""
    parameters = ["ptr %table", "ptr %port", "i64 %lane", "i64 %row", "i1 %out"]
    with module.function("transfer", parameters) as code:
        for field in _rows(code, "%table", Transfer):
            size, matrix = field.item_bytes, code.value(f"inttoptr i64 {field.matrix} to ptr")
            outside = _moved(code, matrix, code.value(f"mul i64 %row, {field.length}"), size)
            inside = _moved(code, _moved(code, "%port", field.offset), "%lane", size)
            apart = code.value(f"mul i64 {size}, {module.lanes}")
            source, target = (
                [
                    code.value(f"select i1 %out, ptr {a}, ptr {b}"),
                    code.value(f"select i1 %out, i64 {a_step}, i64 {b_step}"),
                ]
                for (a, a_step), (b, b_step) in (
                    ((inside, apart), (outside, size)),
                    ((outside, size), (inside, apart)),
                )
            )
            for width in BYTES.values():
                kind, is_so_wide = f"i{8 * width}", code.value(f"icmp eq i64 {size}, {width}")
                with code.when(is_so_wide), code.loop(field.length) as i:
                    bits = code.value(f"load {kind}, ptr {_moved(code, source[0], i, source[1])}")
                    code.do(f"store {kind} {bits}, ptr {_moved(code, target[0], i, target[1])}")


def _step(code: Code, dtype: str, busy: str) -> None:
    lanes, row = code.module.lanes, code.slot("i64")
    for call in _rows(code, "%calls", Call):
        is_plain = code.value(f"icmp eq i64 {call.flags}, 0")
        code.do(f"store i64 0, ptr {row}")

        def has_more(flags: str = call.flags) -> str:
            return code.value(f"icmp slt i64 {_add(code, row, 1)}, {flags}")

        with code.repeat(has_more):
            now = code.value(f"load i64, ptr {row}")
            first, second, third = (_moved(code, "%port", x) for x in call[2:5])
            second = _moved(code, second, now, lanes * BYTES[dtype])
            third = _moved(code, third, now, call.row_bytes)
            flags = code.load(second, dtype).to("bool").name
            flags = code.value(f"bitcast {code.module.vector('bool')} {flags} to i{lanes}")
            runs = code.value(f"or i1 {is_plain}, {code.value(f'icmp ne i{lanes} {flags}, 0')}")
            reached = code.value(f"select i1 {runs}, i64 {now}, i64 {call.flags}")
            code.do(f"store i64 {reached}, ptr {row}")
            with code.when(runs):
                function, table = (code.value(f"inttoptr i64 {x} to ptr") for x in call[:2])
                ports = ", ".join(f"ptr {x}" for x in (first, second, third, "%work", table))
                code.do(f"call void {function}({ports})")
                needed = code.value(f"mul i64 {call.gradients}, {_add(code, busy, 0)}")
                _add(code, code.address("%progress", Index(8)), needed)


def write_advance(module: Module, dtype: str) -> None:
    """`advance` steps chains start to stop until each has finished `draws` more draws.

    `finished` is the offset of that field, or −1 if every step is a draw. A lane that is done is
    copied out and then ignored, so no step has to mask its results.
    """
    _write_transfer(module)
    parameters = [*(f"ptr %{p}" for p in POINTERS), *(f"i64 %{c}" for c in COUNTS)]
    with module.function("advance", parameters) as code:
        counts, busy = code.slot(f"[{module.lanes} x i64]"), code.slot("i64")

        def transfer(table: str, lane: str, row: str, *, out: bool) -> None:
            arguments = f"ptr %{table}, ptr %port, i64 {lane}, i64 {row}, i1 {int(out)}"
            code.do(f"call void @transfer({arguments})")

        def row(chain: str, width: str, column: str) -> str:
            return code.value(f"add i64 {code.value(f'mul i64 {chain}, {width}')}, {column}")

        def load_noise(lane: str, chain: str, draw: str) -> None:
            own = code.value(f"sub i64 {chain}, %start")
            transfer("noise", lane, row(own, "%draws", draw), out=False)

        def finish_draw(lane: str, chain: str, count: str) -> None:
            done = _add(code, count, 1)
            _add(code, "%progress", 1)
            total = code.value(f"add i64 %before, {done}")
            with code.when(code.value(f"icmp eq i64 {code.value(f'urem i64 {total}, %thin')}, 0")):
                slot = code.value(f"sub i64 {code.value(f'udiv i64 {total}, %thin')}, 1")
                transfer("records", lane, row(chain, "%kept", slot), out=True)
            with code.when(code.value(f"icmp slt i64 {done}, %draws")):
                load_noise(lane, chain, done)
            with code.when(code.value(f"icmp eq i64 {done}, %draws")):
                transfer("outputs", lane, chain, out=True)
                _add(code, busy, -1)

        def goes_on() -> str:
            has_work = code.value(f"icmp sgt i64 {_add(code, busy, 0)}, 0")
            may_run = code.value(f"icmp eq i64 {code.value('load volatile i64, ptr %halt')}, 0")
            return code.value(f"and i1 {has_work}, {may_run}")

        always = code.value("icmp slt i64 %finished, 0")
        flags = _moved(code, "%port", code.value(f"select i1 {always}, i64 0, i64 %finished"))
        last, kind = code.value("sub i64 %stop, 1"), SCALARS[dtype]
        with code.loop("%stop", "%start", module.lanes) as group:
            real = code.least(code.value(f"sub i64 %stop, {group}"), module.lanes)
            with code.loop(module.lanes) as lane:
                chain = code.least(code.value(f"add i64 {group}, {lane}"), last)  # or a spare lane
                transfer("inputs", lane, chain, out=False)
                load_noise(lane, chain, "0")
                code.do(f"store i64 0, ptr {_moved(code, counts, lane, 8)}")
            code.do(f"store i64 {real}, ptr {busy}")
            with code.repeat(goes_on):
                _step(code, dtype, busy)
                with code.loop(real) as lane:
                    count = _moved(code, counts, lane, 8)
                    flag = code.value(f"load {kind}, ptr {_moved(code, flags, lane, BYTES[dtype])}")
                    ends = code.value(
                        f"or i1 {always}, {code.value(f'fcmp une {kind} {flag}, 0.0')}"
                    )
                    with code.when(ends):
                        done = code.value(f"load i64, ptr {count}")
                        with code.when(code.value(f"icmp slt i64 {done}, %draws")):
                            finish_draw(lane, code.value(f"add i64 {group}, {lane}"), count)
