"""`deepcopy` shares functions, so a copy's lambdas and hooks would still run the original."""

import copy
import dis
import gc
from collections.abc import Iterator
from functools import partial
from operator import is_not
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn


class Rebinding:
    """Points the functions in a deep copy at that copy. `memo` is the one that `deepcopy` filled.

    Whatever else they capture, such as a list to log to, stays shared.
    """

    def __init__(self, memo: dict[Any, Any]) -> None:
        self._memo = memo
        self._originals = {key for key, value in memo.items() if key not in (id(value), id(memo))}

    def run(self) -> None:
        done = {id(self._memo)}
        while keys := [key for key in self._memo if key not in done]:  # rebinding may copy more
            done.update(keys)
            for key in keys:
                if key != id(self._memo[key]):
                    self._mend(self._memo[key])

    def _mend(self, holder: Any) -> None:
        if isinstance(holder, MethodType):  # its attributes are those of a shared function
            return
        if isinstance(holder, nn.Module):
            self._check_forward(type(holder).forward)
        if isinstance(holder, partial):
            func, args = self._rebound(holder.func), self._rebound(holder.args)
            holder.__setstate__((func, args, holder.keywords, vars(holder)))  # type: ignore[attr-defined]
        table: Any = holder if isinstance(holder, dict | list) else getattr(holder, "__dict__", {})
        for key, value in [*(enumerate(table) if isinstance(table, list) else table.items())]:
            if (rebound := self._rebound(value)) is not value:
                table[key] = rebound

    def _rebound(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
            func = self._function(value.__func__)
            return value if func is value.__func__ else MethodType(func, value.__self__)
        if isinstance(value, BuiltinMethodType) and id(value.__self__) in self._originals:
            return getattr(self._memo[id(value.__self__)], value.__name__)
        items = tuple(map(self._rebound, value)) if type(value) is tuple else ()
        return items if items and any(map(is_not, items, value)) else value

    def _function(self, old: FunctionType) -> Any:
        self._refuse_parts(old, _globals_read(old))
        if id(old) in self._memo or not self._leads_to_original(old):
            return self._memo.get(id(old), old)
        shared = old.__closure__ or ()
        stale = [c for c in shared if id(c) not in self._memo and self._leads_to_original(c)]
        self._memo.update({id(cell): CellType() for cell in stale})
        cells = tuple(self._memo.get(id(cell), cell) for cell in shared)
        new = self._memo[id(old)] = FunctionType(old.__code__, old.__globals__, None, None, cells)
        for cell in stale:
            self._memo[id(cell)].cell_contents = self._captured(cell.cell_contents)
        new.__defaults__ = tuple(map(self._captured, old.__defaults__ or ()))
        new.__kwdefaults__ = {k: self._captured(v) for k, v in (old.__kwdefaults__ or {}).items()}
        vars(new).update(vars(old))
        return new

    def _captured(self, value: Any) -> Any:
        is_stale = self._leads_to_original(value)
        return self._rebound(copy.deepcopy(value, self._memo) if is_stale else value)

    def _leads_to_original(self, start: Any) -> bool:
        seen, waiting = set(), [start]
        while waiting:
            if id(value := waiting.pop()) in self._originals:
                return True
            if id(value) in seen or isinstance(value, type | ModuleType | Tensor):
                continue
            seen.add(id(value))
            if isinstance(value, FunctionType):
                waiting += [value.__closure__, value.__defaults__, value.__kwdefaults__]
            else:
                waiting += gc.get_referents(value)
        return False

    def _check_forward(self, forward: Any) -> None:
        """A class is shared with the original, so its code cannot be rebound."""
        if isinstance(forward, FunctionType):
            cells = zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True)
            captured = {name: value for name, cell in cells for value in gc.get_referents(cell)}
            self._refuse_parts(forward, _globals_read(forward) | captured)

    def _refuse_parts(self, function: FunctionType, variables: dict[str, Any]) -> None:
        for name, value in variables.items():
            has_state = isinstance(value, nn.Module) and [*value.parameters(), *value.buffers()]
            if id(value) in self._originals and (has_state or isinstance(value, nn.Parameter)):
                raise ValueError(
                    f"{function.__qualname__} reaches the module through the outer variable "
                    f"{name!r}, so a copy of the module would still run yours. Make it a method "
                    "that reaches each part through self."
                )


def _globals_read(function: FunctionType) -> dict[str, Any]:
    return {name: function.__globals__.get(name) for name in _global_names(function.__code__)}


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _global_names(inner)
