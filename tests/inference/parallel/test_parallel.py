"""Work in other processes, on a Dask cluster or in several threads is the serial work."""

import ctypes
import multiprocessing
import os
import signal
import socket
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing import forkserver
from types import SimpleNamespace
from unittest import mock

import dask
import joblib
import numpy as np
import pyro
import pytest
import threadpoolctl
import torch
from distributed import Client, LocalCluster
from sklearn.base import clone
from tqdm import tqdm

import ppmodels as pp
from ppmodels.inference.errors import held_warnings, warn
from ppmodels.inference.parallel import cluster, threads
from ppmodels.inference.parallel import tasks as parallel
from ppmodels.inference.parallel.cluster import dask_cluster
from ppmodels.inference.parallel.tasks import run_tasks, worker_count

pytestmark = pytest.mark.filterwarnings("ignore::ppmodels.inference.errors.ConvergenceWarning")

SHORT = {"num_chains": 4, "num_warmup": 20, "num_samples": 16, "progress": False}
LOOPBACK = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
}


def table(rows=40, inputs=2):
    generator = np.random.default_rng(0)
    X = generator.normal(size=(rows, inputs))
    return X, (X[:, 0] * X[:, 1] + X[:, 0] + generator.normal(size=rows) / 2 > 0).astype(int)


@pytest.fixture(scope="module")
def client():
    """Two worker processes of two threads, forked from one import so that a restart is cheap."""
    modules = ["distributed", "ppmodels.comparison.compare", "ppmodels.estimators.classifier"]
    multiprocessing.set_forkserver_preload(modules)
    # Dask would set this in our own environment, which makes joblib restart its local workers.
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
        forkserver.ensure_running()
    settings = {"worker.multiprocessing-method": "forkserver", "nanny.pre-spawn-environ": {}}
    with (
        mock.patch.dict(os.environ),
        dask.config.set({f"distributed.{name}": value for name, value in settings.items()}),
        LocalCluster(n_workers=2, threads_per_worker=2, silence_logs=50, **LOOPBACK) as local,
        Client(local, set_as_default=False) as client,
    ):
        yield client


IN_PROCESSES = [pytest.param(backend, marks=pytest.mark.long) for backend in ("loky", "dask")]


@pytest.fixture(params=["serial", "threading", *IN_PROCESSES])
def n_jobs(request):
    if request.param == "serial":
        yield None
        return
    options = {"client": request.getfixturevalue("client")} if request.param == "dask" else {}
    with joblib.parallel_config(backend=request.param, **options):
        yield 2


@contextmanager
def thread_counts(count):
    """As a user would set them."""
    before, libraries = torch.get_num_threads(), threadpoolctl.ThreadpoolController()
    torch.set_num_threads(count)
    limits = threads._in_passing_thread(lambda: libraries.limit(limits=count, user_api="blas"))
    try:
        yield
    finally:
        threads._in_passing_thread(limits.restore_original_limits)
        torch.set_num_threads(before)


def counts_now():
    libraries = sorted((x["filepath"], x["num_threads"]) for x in threadpoolctl.threadpool_info())
    return torch.__config__.parallel_info(), libraries


def test_results_and_progress_come_in_order_in_the_callers_thread(n_jobs):
    seen = []
    tasks = (lambda k=k: torch.arange(k) for k in range(7))
    results = run_tasks(tasks, n_jobs, lambda k: seen.append((k, threading.current_thread())))
    assert [result.tolist() for result in results] == [list(range(k)) for k in range(7)]
    assert seen == [(k, threading.current_thread()) for k in range(7)]
    assert run_tasks([], n_jobs) == []


def test_warnings_reach_the_caller_and_obey_the_callers_filters(n_jobs):
    def task(message):
        return lambda: warn(message, pp.ConvergenceWarning)

    tasks = [task(message) for message in "abab"]
    for action, expected in (("always", "abab"), ("ignore", "")):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter(action, pp.ConvergenceWarning)
            run_tasks(tasks, n_jobs)
        ours = [w for w in caught if w.category is pp.ConvergenceWarning]
        assert "".join(str(w.message) for w in ours) == expected
    with warnings.catch_warnings():
        warnings.simplefilter("error", pp.ConvergenceWarning)
        with pytest.raises(pp.ConvergenceWarning, match=r"^a$"):
            run_tasks(tasks, n_jobs)


@pytest.mark.long
def test_another_librarys_warning_in_every_local_worker_is_shown_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", UserWarning)
        run_tasks([lambda: warnings.warn("again", stacklevel=1)] * 4, 2)
    assert [str(w.message) for w in caught] == ["again"]


def test_nesting_does_not_multiply_workers(n_jobs):
    def place():
        return os.getpid(), threading.get_ident()

    def outer():
        inner = joblib.Parallel(2)(joblib.delayed(place)() for _ in range(2))
        return {place(), *run_tasks([place] * 2, 2), *inner}, worker_count(-1)

    if n_jobs is None:
        assert run_tasks([lambda: worker_count(2)], None) == [2]
    else:
        assert [(len(places), n) for places, n in run_tasks([outer] * 3, n_jobs)] == [(1, 1)] * 3


def test_workers_share_out_the_cores_and_the_callers_counts_stay(n_jobs):
    def task():
        blas = {x["num_threads"] for x in threadpoolctl.threadpool_info()}
        return os.getpid(), threads.thread_count(), {torch.get_num_threads(), *blas}

    with thread_counts(2):
        before = counts_now()
        found = run_tasks([task] * 8, n_jobs)
        assert counts_now() == before
    assert all(others == {1} for _, _, others in found)
    busy = sum({process: count for process, count, _ in found}.values())
    assert busy <= max(joblib.cpu_count(), 2)


@pytest.mark.parametrize(
    ("others", "share"),
    [({}, 16), ({"tcp://a:2": 16}, 8), ({"tcp://b:2": 16}, 16), ({"tcp://a:2": 48}, 4)],
)
def test_a_dask_worker_shares_only_with_those_on_its_machine(others, share, monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 16)
    worker = SimpleNamespace(address="tcp://a:1", state=SimpleNamespace(nthreads=16))
    crew = parallel._Crew(parallel._process(), 2, {worker.address: 16} | others)
    assert crew.cores_here(worker) == share


def test_a_dask_worker_uses_its_own_threads_outside_our_tasks_too(client):
    assert client.submit(threads.thread_count).result() == 2


def test_what_cannot_be_sent_is_an_error_and_not_a_hang(client):
    lock = threading.Lock()
    with (
        joblib.parallel_config(backend="dask", client=client),
        pytest.raises(ValueError, match=r"cannot be sent to other processes.*lock"),
    ):
        run_tasks([lambda: lock.locked()], None)


@pytest.mark.parametrize("n_jobs", [0, 1.5, "2", True])
def test_a_bad_number_of_jobs_is_refused(n_jobs):
    with pytest.raises(ValueError, match="n_jobs must be"):
        run_tasks([int], n_jobs)


def test_a_thread_holds_back_only_its_own_warnings():
    with (
        pytest.warns(UserWarning) as shown,
        held_warnings() as held,
        ThreadPoolExecutor(1) as other,
    ):
        warn("mine")
        other.submit(warn, "theirs").result()
    assert held == [("mine", UserWarning)]
    assert [str(w.message) for w in shown] == ["theirs"]


def test_numpys_own_blas_is_held_to_one_thread():
    """Asked directly, since an old threadpoolctl neither limits it nor lists it."""
    try:
        count = ctypes.CDLL(np._core._multiarray_umath.__file__).scipy_openblas_get_num_threads64_
    except (AttributeError, OSError):
        pytest.skip("this NumPy does not bundle OpenBLAS")
    with thread_counts(2):
        with threads.single_threaded():
            assert count() == 1
        assert count() == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.long
def test_a_forked_child_predicts_after_its_parent_has_used_two_threads():
    X, y = table(3000, 8)
    with thread_counts(2):
        estimator = pp.Classifier(pp.Network(16, prior_scale=1.0), **SHORT).fit(X[:40], y[:40])
        expected = estimator.predict_proba(X)
        torch.ones(10**6).exp()  # now OpenMP has threads, whatever the fit did

        def predict():
            np.testing.assert_equal(estimator.predict_proba(X), expected)
            assert torch.ones(10**6).sum() == 10**6

        child = multiprocessing.get_context("fork").Process(target=predict, daemon=True)
        child.start()
    child.join(timeout=120)
    assert child.exitcode == 0


def test_an_address_sends_the_work_to_that_cluster(client):
    with dask_cluster(client.scheduler.address):
        assert set(run_tasks([os.getpid] * 4, None)) <= set(client.run(os.getpid).values())
    assert run_tasks([os.getpid], None) == [os.getpid()]


def test_a_cluster_that_cannot_be_used_gets_a_clear_error(monkeypatch):
    def refused(address, message):
        with pytest.raises(ValueError, match=message), dask_cluster(address):
            pass

    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.5)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        refused(f"tcp://127.0.0.1:{unheard.getsockname()[1]}", "No Dask scheduler answers")
    for address in ("", "127.0.0.1", "tcp://127.0.0.1", "127.0.0.1:port", "pigeon://127.0.0.1:0"):
        refused(address, "not a scheduler's address")
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 30)
    monkeypatch.setattr(cluster, "WORKERS_SECONDS", 0.2)
    with LocalCluster(n_workers=0, **LOOPBACK) as empty:
        refused(empty.scheduler_address, "has no workers")
        monkeypatch.setattr(cluster, "find_spec", lambda name: None)
        refused(empty.scheduler_address, r"ppmodels\[dask\]")


def test_a_cluster_too_small_for_joblib_to_use_is_pointed_out():
    options = {"processes": False, "protocol": "tcp", "silence_logs": 50, **LOOPBACK}
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, **options) as local,
        pytest.warns(UserWarning, match="only one thread"),
        dask_cluster(local.scheduler_address),
    ):
        assert run_tasks([threads.dask_worker], None) == [None]


@pytest.mark.long
def test_a_scheduler_that_is_lost_midway_is_an_error():
    options = {"processes": False, "protocol": "tcp", "silence_logs": 50, **LOOPBACK}
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "1s"}),  # or closing takes 30
        LocalCluster(n_workers=1, threads_per_worker=2, **options) as local,
        pytest.raises(ConnectionError, match="connection to its scheduler was lost"),
        dask_cluster(local.scheduler_address),
    ):
        run_tasks([int, lambda: time.sleep(1)], None, lambda _: local.sync(local.scheduler.close))


def compared(process, n_jobs):
    result = pp.compare(process, *table(), folds=2, n_jobs=n_jobs, **SHORT)
    found = {name: score.row_losses for name, score in result.methods.items()}
    assert found.keys() >= {"map", "laplace", "committee", "linear", "forest"}
    return found | {"notes": result.notes, "verdict": str(result.verdict)}


def ranked(process, n_jobs):
    processes = [clone(process).set_params(hidden=hidden) for hidden in (1, 2)]
    options = {"num_chains": 4, "progress": False, "n_jobs": n_jobs}
    ranking = pp.rank_by_evidence(processes, *table(), **options)
    return ranking.to_frame().to_dict("list") | {"best": ranking.best.predict_proba(table()[0])}


def swept(process, n_jobs):
    X, y = table()
    options = {"test": (X[:20], y[:20]), "methods": ("map", "committee"), "n_jobs": n_jobs}
    study = pp.studies.prior_scales(process, X[20:], y[20:], scales=(1.0, 3.0), **options, **SHORT)
    return study.to_frame().drop(columns="seconds", errors="ignore").to_dict("list")


def committee(process, n_jobs):
    options = SHORT | {"num_chains": 32, "n_jobs": n_jobs, "random_state": 0}
    posterior = pp.Classifier(process, **options).fit(*table()).posterior_
    return {name: x.numpy() for name, x in posterior.samples.items()} | posterior.diagnostics


def own_network(note, doomed=()):
    """A class that cannot be imported, like a notebook's. It notes where it runs, and the first of
    the `doomed` workers to have begun a fit is killed, as by a failing machine."""

    class Own(pp.Network):
        def head(self, x, theta):
            (note / str(os.getpid())).touch()
            if os.getpid() in doomed:
                with suppress(FileExistsError):
                    (note / "killed").touch(exist_ok=False)
                    os.kill(os.getpid(), signal.SIGKILL)
            return super().head(x, theta)

    return Own(2, prior_scale=1.0)


@pytest.mark.long
@pytest.mark.parametrize("work", [ranked, pytest.param(swept, marks=pytest.mark.slow), committee])
def test_a_cluster_gives_the_serial_results(work, client, tmp_path):
    expected = work(own_network(tmp_path), None)
    with joblib.parallel_config(backend="dask", client=client):
        np.testing.assert_equal(work(own_network(tmp_path), None), expected)
    assert len(list(tmp_path.iterdir())) > 1


def sampler_study(model):
    targets = [pp.targets.banana(), pp.Target(model, torch.zeros(3))]
    study = pp.studies.samplers(targets, "nuts", gradients=20_000, num_warmup=40, progress=False)
    return study.to_frame().filter(regex="^(?!.*second)").to_dict("list")


def calibration(model):
    result = pp.studies.calibration(model, torch.zeros(3), runs=2, draws=9, **SHORT)
    return result.ranks.to_dict("list")


@pytest.mark.long
@pytest.mark.parametrize("study", [sampler_study, calibration])
def test_a_cluster_gives_the_serial_studies_of_samplers(study, client, tmp_path):
    def model(y):
        (tmp_path / str(os.getpid())).touch()
        mean = pyro.sample("mean", pyro.distributions.Normal(0 * y, 1.0).to_event(1))
        pyro.sample("y", pyro.distributions.Normal(mean, 1.0).to_event(1), obs=y)

    expected = study(model)
    with joblib.parallel_config(backend="dask", client=client):
        np.testing.assert_equal(study(model), expected)
    assert len(list(tmp_path.iterdir())) > 1


@pytest.mark.long
@pytest.mark.parametrize("work", [compared, pytest.param(committee, marks=pytest.mark.slow)])
def test_a_cluster_gives_the_serial_results_even_if_a_worker_is_killed(work, client, tmp_path):
    expected = work(own_network(tmp_path), None)
    assert [path.name for path in tmp_path.iterdir()] == [str(os.getpid())]
    client.wait_for_workers(2, timeout=120)
    workers = set(client.run(os.getpid).values())
    with joblib.parallel_config(backend="dask", client=client):
        np.testing.assert_equal(work(own_network(tmp_path, workers), None), expected)
    assert (tmp_path / "killed").exists()
    client.wait_for_workers(2, timeout=120)
    assert len(workers - set(client.run(os.getpid).values())) == 1


def noted_model(note, branches=False):
    def model(y):
        (note / str(os.getpid())).touch()
        theta = pyro.sample("theta", pyro.distributions.Normal(torch.zeros(3), 2.0).to_event(1))
        scale = pyro.param("scale", torch.tensor(1.5), pyro.distributions.constraints.positive)
        scale = 2.0 if branches and int(theta[0]) > 9 else scale
        pyro.sample("y", pyro.distributions.StudentT(4.0, theta.sum(), scale), obs=y)

    return model


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::ppmodels.FallbackWarning")
@pytest.mark.parametrize(
    ("branches", "options"),
    [
        (False, {"num_chains": 7, "num_warmup": 60, "num_samples": 8, "thin": 2}),
        (False, {"method": "smc", "num_chains": 3, "num_samples": 30}),
        (True, {"num_chains": 5, "num_warmup": 2, "num_samples": 2, "max_tree_depth": 2}),
    ],
    ids=["nuts", "smc", "eager"],
)
def test_chains_and_particles_on_a_cluster_are_the_serial_ones(branches, options, client, tmp_path):
    def run():
        found = pp.sample(model, torch.tensor(1.0), progress=False, **options)
        assert found.backend == ("eager" if branches else "native")
        tensors = {name: x.numpy() for name, x in (found.samples | found.statistics).items()}
        return tensors, found.diagnostics, found.log_evidence

    model = noted_model(tmp_path, branches)
    expected = run()
    with joblib.parallel_config(backend="dask", client=client):
        np.testing.assert_equal(run(), expected)
    assert len(list(tmp_path.iterdir())) > 1


@pytest.mark.slow
def test_chains_in_local_processes_are_the_serial_ones_and_can_go_on(tmp_path):
    model, y = noted_model(tmp_path), torch.tensor(1.0)
    one, two = (pp.sample(model, y, n_jobs=n, **SHORT).extended(4).samples for n in (1, 2))
    assert torch.equal(one["theta"], two["theta"])
    assert len(list(tmp_path.iterdir())) > 1
    with pytest.warns(UserWarning, match="ran in this process"):
        pp.sample(
            model, y, n_jobs=2, backend="torch", **SHORT | {"num_warmup": 0, "num_samples": 1}
        )


@pytest.mark.long
def test_local_processes_give_the_serial_results(tmp_path):
    process = own_network(tmp_path)
    np.testing.assert_equal(committee(process, 2), committee(process, 1))
    assert len(list(tmp_path.iterdir())) > 1


@pytest.mark.long
def test_a_fit_does_not_depend_on_the_thread_counts():
    """Wide enough that LAPACK, k-means and torch's sums all split their work."""
    X, y = table(600, 60)

    def fitted():
        options = {"num_chains": 2, "progress": False, "random_state": 0}
        estimator = pp.Classifier(pp.RBF(2, prior_scale=1.0), "laplace", **options).fit(X, y)
        return estimator.predict_proba(X), estimator.evidence_

    with thread_counts(1):
        expected = fitted()
    with thread_counts(3):
        before = counts_now()
        np.testing.assert_equal(fitted(), expected)
        assert counts_now() == before


@pytest.mark.long
def test_fits_and_predictions_from_several_threads_are_the_serial_ones():
    X, y = table()

    def fitted(method):
        process = pp.Network(2, prior_scale=1.0)
        return pp.Classifier(process, method, random_state=0, **SHORT).fit(X, y)

    def state():
        random = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        pyro_state = list(pyro.get_param_store()), pyro.poutine.is_validation_enabled()
        return random, pyro_state, torch.get_default_dtype(), counts_now()

    methods = ["variational", "laplace", "committee", "variational", "early_stopping"]
    serial = {method: fitted(method) for method in dict.fromkeys(methods)}
    expected = {method: estimator.predict_proba(X) for method, estimator in serial.items()}

    def work(method):
        shared = [estimator.predict_proba(X) for estimator in serial.values()]
        return [fitted(method).predict_proba(X), *shared]

    with thread_counts(2), ThreadPoolExecutor(len(methods)) as pool:
        before = state()
        for method, found in zip(methods, pool.map(work, methods), strict=True):
            np.testing.assert_equal(found, [expected[method], *expected.values()], method)
        assert state() == before


@pytest.mark.parametrize("method", ["committee", "map", "variational"])
def test_ctrl_c_in_a_fit_leaves_the_threads_idle_and_the_counts_as_they_were(method, monkeypatch):
    def interrupt(bar, done=1):
        raise KeyboardInterrupt

    estimator = pp.Classifier(pp.Network(2, prior_scale=1.0), method, **SHORT)
    monkeypatch.setattr(tqdm, "update", interrupt)
    with thread_counts(2):
        before = counts_now()
        with pytest.raises(KeyboardInterrupt):
            estimator.set_params(progress=True).fit(*table())
        assert counts_now() == before
        both = threading.Barrier(2, timeout=60)
        assert set(threads.pool().map(lambda _: both.wait(), range(2))) == {0, 1}
    assert not pyro.poutine.runtime.am_i_wrapped() and not hasattr(estimator, "posterior_")


def test_an_error_that_only_a_worker_meets_comes_with_its_traceback(client):
    caller = os.getpid()
    with (
        joblib.parallel_config(backend="dask", client=client),
        pytest.raises(RuntimeError, match=r"(?s)only on a worker.*ZeroDivisionError"),
    ):
        run_tasks([lambda: 1 / (os.getpid() == caller)], None)


# Last, since joblib ends its local workers after an error, and they are slow to start.
def test_the_first_error_keeps_its_type_message_and_earlier_warnings(n_jobs):
    class Picky(ValueError):
        def __init__(self, row, column):
            super().__init__(f"row {row}, column {column}")
            self.row = row

    def fails():
        warn("on the way")
        raise Picky(3, 4)

    with pytest.warns(UserWarning) as caught, pytest.raises(Picky) as raised:
        run_tasks([int, fails, lambda: 1 / 0, int, int, int], n_jobs)
    assert (str(raised.value), raised.value.row) == ("row 3, column 4", 3)
    assert [str(w.message) for w in caught] == ["on the way"]
