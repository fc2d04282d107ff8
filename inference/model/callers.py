"""Where the model's own code stands in the stack of calls, and whether it would catch an error."""

import dis
import inspect
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

Call = tuple[CodeType, int]  # a function, and the instruction that it is at

_COMPILER = "ppmodels.inference.compiler."
_HELPERS = [f"{__package__}.{name}" for name in ("callers", "cholesky", "indexing", "isolation")]
_IN_BETWEEN = ("torch.", "pyro.poutine.", _COMPILER, *_HELPERS)  # these do not run the model


def model_calls() -> Iterator[Call]:
    """The model's calls in progress, from the innermost out to the code of ours that runs it."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module in (f"{_COMPILER}trace.paths", f"{_COMPILER}mapping"):
            return
        is_hook = frame.f_code.co_name == "__torch_function__"
        if not (is_hook or module.startswith(_IN_BETWEEN)):
            if module.startswith("ppmodels."):
                return
            yield frame.f_code, frame.f_lasti
        frame = frame.f_back


def model_may_catch() -> bool:
    """Whether an error raised now would pass through a `try` or a `suppress` of the model's."""
    return any(_is_guarded(*call) for call in model_calls())


@lru_cache(maxsize=4096)
def _is_guarded(code: CodeType, at: int) -> bool:
    bytecode = dis.Bytecode(code)
    names = {step.offset: step.opname for step in bytecode}
    entries = bytecode.exception_entries  # type: ignore[attr-defined]
    while handlers := [entry.target for entry in entries if entry.start <= at < entry.end]:
        at = handlers[0]  # which lies within the reach of the next one out
        is_with = names.get(at + 2) == "WITH_EXCEPT_START"
        if names[at] == "PUSH_EXC_INFO" and (not is_with or "suppress" in code.co_names):
            return True
    return False
