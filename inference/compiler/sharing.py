"""Share the groups of one density call between threads, in native code.

A call can take twenty microseconds, and waking a thread takes longer. So a helper that has been
woken watches a board for a moment, and a caller posts its groups there and starts on them itself.
It never waits for a helper to arrive, only for groups that one has taken.
"""

from .assembler import Code, Index, Module

_FIELDS = ("unclaimed", "finished", "z", "values", "gradients", "chains")
BOARD_LENGTH = len(_FIELDS)
_IDLE_LOOKS = 150_000  # a fraction of a millisecond


def _field(code: Code, name: str) -> str:
    return code.address("%board", Index(8 * _FIELDS.index(name)))


def _look(code: Code, name: str) -> str:
    return code.value(f"load atomic i64, ptr {_field(code, name)} acquire, align 8")


def write_sharing(module: Module) -> None:
    """`lead` evaluates all the chains, with the aid of any thread that is inside `help`."""
    own = ["ptr %board", "ptr %scratch", "ptr %table"]
    with module.function("take", own, "i1") as code:
        left = _look(code, "unclaimed")
        is_open = code.value(f"icmp sgt i64 {left}, 0")
        with code.when(is_open):
            group = code.value(f"sub i64 {left}, 1")
            swap = (
                f"cmpxchg ptr {_field(code, 'unclaimed')}, i64 {left}, i64 {group} acq_rel acquire"
            )
            with code.when(code.value(f"extractvalue {{i64, i1}} {code.value(swap)}, 1")):
                # The call cannot end before this group does, so the board is still this call's.
                arrays = [code.value(f"load ptr, ptr {_field(code, f)}") for f in _FIELDS[2:5]]
                pointers = ", ".join(f"ptr {p}" for p in (*arrays, "%scratch", "%table"))
                first = code.value(f"mul i64 {group}, {module.lanes}")
                code.do(
                    f"call void @evaluate({pointers}, i64 {first}, i64 {_look(code, 'chains')})"
                )
                code.value(f"atomicrmw add ptr {_field(code, 'finished')}, i64 1 release")
        code.do(f"ret i1 {is_open}")
    take = f"call i1 @take({', '.join(own)})"

    posted = ["ptr %z", "ptr %values", "ptr %gradients", "i64 %chains"]
    with module.function("lead", own + posted) as code:
        for name, argument in zip(_FIELDS[1:], ["i64 0", *posted], strict=True):
            code.do(f"store {argument}, ptr {_field(code, name)}")
        padded = code.value(f"add i64 %chains, {module.lanes - 1}")
        groups = code.value(f"udiv i64 {padded}, {module.lanes}")
        code.do(f"store atomic i64 {groups}, ptr {_field(code, 'unclaimed')} release, align 8")
        with code.repeat(lambda: code.value(f"icmp slt i64 {_look(code, 'finished')}, {groups}")):
            code.value(take)

    with module.function("help", own) as code:
        idle = code.slot("i64")
        code.do(f"store i64 0, ptr {idle}")
        with code.repeat(lambda: code.value(f"icmp slt i64 {looks}, {_IDLE_LOOKS}")):
            longer = code.value(f"add i64 {code.value(f'load i64, ptr {idle}')}, 1")
            looks = code.value(f"select i1 {code.value(take)}, i64 0, i64 {longer}")
            code.do(f"store i64 {looks}, ptr {idle}")
