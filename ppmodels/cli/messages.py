"""What the user sees when something is wrong: one line each, and never a traceback."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

from ppmodels.inference.files.writing import check_writable


@contextmanager
def plain_messages() -> Iterator[None]:
    """Turn warnings, bad input and Ctrl-C into single lines on standard error."""
    shown: set[str] = set()

    def show(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            typer.echo(f"Warning: {message}", err=True)

    with warnings.catch_warnings():
        warnings.showwarning = show
        try:
            yield
        except BrokenPipeError:
            raise  # typer ends quietly, as `| head` expects
        except (ValueError, OSError, MemoryError) as error:
            typer.echo(f"Error: {' '.join(_explain(error).splitlines())}", err=True)
            raise typer.Exit(2) from error
        except KeyboardInterrupt:
            typer.echo("Interrupted.", err=True)
            raise typer.Exit(130) from None


def check_output(path: Path | None, *inputs: Path | None) -> None:
    """Refuse, before any work is done, a path that cannot be written or that is an input."""
    if path is None:
        return
    check_writable(path)
    for source in inputs:
        if source and source.exists() and path.exists() and path.samefile(source):
            raise ValueError(
                f"Writing {path} would overwrite the input {source}. Choose another name."
            )


def _explain(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "There is not enough memory. Use fewer rows or columns, or a smaller model."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error)
