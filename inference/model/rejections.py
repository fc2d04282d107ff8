"""Tell an error by which a model rules a point out from a fault in the model."""

import dis
from types import TracebackType

import torch


def origin(error: BaseException) -> TracebackType:
    """Where an error was raised, or the first one if ours or Pyro's handlers reworded it."""
    end = error.__traceback__
    assert end is not None
    while end.tb_next is not None:
        end = end.tb_next
    earlier = error.__context__
    is_caught_here = (
        earlier and earlier.__traceback__ and earlier.__traceback__.tb_frame is end.tb_frame
    )
    return origin(earlier) if earlier and is_caught_here and _is_machinery(end) else end


def _is_machinery(place: TracebackType) -> bool:
    """What torch raises in Python is about shapes and types, unless it validates values."""
    module = place.tb_frame.f_globals.get("__name__", "")
    is_validation = module == "torch.distributions.distribution"
    return module.startswith(("ppmodels.", "pyro.poutine", "torch.")) and not is_validation


def is_rejection(error: BaseException) -> bool:
    """Whether the model rules a point out: by its own `raise` or `assert`, or a failed factor."""
    if isinstance(error, torch.linalg.LinAlgError):  # type: ignore[attr-defined]
        return True
    end = origin(error)
    is_meant = end.tb_frame.f_code.co_code[end.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return is_meant and not _is_machinery(end) and not isinstance(error, NotImplementedError)


class Rejections(list[Exception]):
    """As a context, it keeps an error by which the model rules a point out, and carries on."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception) and is_rejection(error):
            self.append(error)
            return True
        return False
