"""Send joblib's tasks to a Dask cluster, given its scheduler's address."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import joblib

from ..errors import warn

CONNECT_SECONDS = 10
WORKERS_SECONDS = 30


@contextmanager
def dask_cluster(address: str) -> Iterator[None]:
    """Inside, `run_tasks` uses the workers of the scheduler at `address`."""
    if find_spec("distributed") is None:
        raise ValueError("A scheduler needs Dask, which is an extra: pip install 'ppmodels[dask]'")
    from distributed import Client
    from distributed.comm.addressing import get_address_host_port

    try:
        # Given no address or no port, Dask would start a cluster or guess.
        host, port = get_address_host_port(address, strict=False)
        is_valid = host and 0 < port < 2**16
    except (ValueError, NotImplementedError):
        is_valid = False
    if not is_valid:
        raise ValueError(
            f"{address!r} is not a scheduler's address. `dask scheduler` prints one as it starts, "
            "in the form tcp://HOST:8786."
        )
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"No Dask scheduler answers at {address} ({error}). Check the address, and that "
            "`dask scheduler` is running there."
        ) from error
    try:
        try:
            client.wait_for_workers(1, timeout=WORKERS_SECONDS)
        except TimeoutError as error:
            raise ValueError(
                f"The scheduler at {address} has no workers. Start some with "
                f"`dask worker {address}`."
            ) from error
        if sum(client.nthreads().values()) == 1:
            warn(
                f"The cluster at {address} has only one thread, so joblib will do the work on this "
                "machine unless more workers join.",
            )
        with joblib.parallel_config(backend="dask", client=client):
            yield
    finally:
        client.close()
