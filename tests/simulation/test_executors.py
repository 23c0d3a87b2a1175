import hashlib
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import astuple, replace

import pytest
import twins
from sweeps import Watched, assert_same_numbers, wait_until

import eigengossip as eg
from eigengossip.simulation.sweeps import cluster, worker

TOPOLOGIES = ["ring:6", "random-matching:6"]
GRID = {"algorithm": "dsgd,tracking", "rounds": 50, "step_size": [0.01, 0.1], "seeds": 2}


@pytest.fixture
def problem(tmp_path):
    return Watched(*astuple(eg.quadratic()), str(tmp_path / "deliveries"))


@pytest.fixture(scope="module")
def expected():
    return eg.simulate(TOPOLOGIES, eg.quadratic(), **GRID)


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.fixture(scope="module")
def client():
    from distributed import Client, LocalCluster

    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **local) as dask, Client(dask) as client:
        yield client


def test_threads_share_the_problem(problem, expected):
    with ThreadPoolExecutor(3) as pool:
        assert_same_numbers(eg.simulate(TOPOLOGIES, problem, executor=pool, **GRID), expected)
    assert not os.path.exists(problem.log)  # noqa: PTH110
    assert worker.loaded == {}


@pytest.mark.parametrize("stored", [False, True])
def test_each_process_gets_the_problem_once(problem, expected, processes, stored, tmp_path):
    out = tmp_path / "out" if stored else None
    assert_same_numbers(
        eg.simulate(TOPOLOGIES, problem, executor=processes, out=out, **GRID), expected
    )
    assert 1 <= len(problem.deliveries()) == len(set(problem.deliveries())) <= 2


def test_workers_that_see_no_file_are_sent_the_problem(problem, expected, processes, tmp_path):
    class Distant:
        def submit(self, work, payload, *arguments):
            return processes.submit(work, replace(payload, path=tmp_path / "nowhere"), *arguments)

    assert_same_numbers(eg.simulate(TOPOLOGIES, problem, executor=Distant(), **GRID), expected)


def test_data_and_a_users_own_algorithm_reach_the_workers(processes):
    class Signs(eg.Algorithm):
        def step(self, x, gradient, state, now):
            return now.mix(now.descend(x, gradient / (abs(gradient) + 1e-9))), state

    settings = GRID | {"algorithm": ["dsgd", Signs()], "step_schedule": lambda t: 1 / (1 + t)}
    arguments = "ring:4", eg.logistic(twins.blobs())
    remote = eg.simulate(*arguments, executor=processes, **settings)
    assert_same_numbers(remote, eg.simulate(*arguments, **settings))


def test_a_broken_pool_is_explained_and_its_runs_are_kept(tmp_path):
    settings = {"rounds": 20, "step_size": 0.1, "seeds": 3, "out": tmp_path}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        victim = pool.submit(os.getpid).result()

        def dies_on_six_nodes(x):
            if len(x) == 6:
                os.kill(victim, signal.SIGKILL)
            return 0

        settings["metrics"] = dies_on_six_nodes
        with pytest.raises(OSError, match="lost a worker"):
            eg.simulate(["ring:4", "ring:6"], eg.quadratic(), executor=pool, **settings)
    assert [run.topology for run in eg.load_sweep(tmp_path).runs] == ["ring:4"]


def test_ctrl_c_stops_the_jobs_that_are_running(tmp_path):
    def interrupt(done, total):
        if any(tmp_path.glob("checkpoints/*.npz")):
            raise KeyboardInterrupt

    endless = {"rounds": 10**10, "step_size": 0.1, "seeds": 3, "checkpoint_seconds": 0}
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(eg.Interrupted):
            eg.simulate(
                "ring:4", eg.quadratic(), executor=pool, out=tmp_path, progress=interrupt, **endless
            )
        assert pool.submit(lambda: "free").result(timeout=300) == "free"


@pytest.mark.parametrize("way", ["client", "address", "executor"])
def test_each_dask_worker_gets_the_problem_once(problem, expected, client, way):
    ways = {
        "client": client,
        "address": client.scheduler.address,
        "executor": client.get_executor(),
    }
    assert_same_numbers(eg.simulate(TOPOLOGIES, problem, executor=ways[way], **GRID), expected)
    assert 1 <= len(problem.deliveries()) == len(set(problem.deliveries())) <= 2
    if way != "executor":
        assert not any(client.run(lambda: len(worker.loaded)).values())


@pytest.mark.parametrize("kind", ["client", "processes"])
def test_two_sweeps_share_the_workers_and_keep_their_problems(expected, kind, request, tmp_path):
    executor, inner = request.getfixturevalue(kind), []
    first, second = (Watched(*astuple(eg.quadratic()), str(tmp_path / it)) for it in "ab")
    many = GRID | {"seeds": 50}  # more than are submitted at once

    def start_another(done, total):
        if done and not inner:
            inner.append(eg.simulate(TOPOLOGIES, second, executor=executor, **GRID))

    assert eg.simulate(
        TOPOLOGIES, first, executor=executor, progress=start_another, **many
    ).complete
    assert_same_numbers(inner[0], expected)
    for problem in first, second:
        assert len(problem.deliveries()) == len(set(problem.deliveries()))


def test_a_worker_drops_only_the_problems_that_it_can_do_without(monkeypatch):
    monkeypatch.setattr(worker, "loaded", {})
    content = pickle.dumps([])
    digest = hashlib.sha256(content).digest()
    unknown = [(name, None) for name in "abcde"]
    for name, running in [("running", lambda: True), ("ended", lambda: False), *unknown]:
        worker.Payload(name, digest, os.getpid(), content=content).load(running)
    assert list(worker.loaded) == ["running", *"bcde"]


def test_the_problem_of_a_killed_sweep_is_freed_by_the_next(client):
    content = pickle.dumps([])
    payload = worker.Payload("killed", hashlib.sha256(content).digest(), 0, content=content)
    client.register_plugin(cluster._ProblemPlugin(payload, "a client that has gone"))
    eg.simulate("ring:4", eg.quadratic(), rounds=5, step_size=0.1, executor=client)
    assert not any(client.run(lambda: "killed" in worker.loaded).values())


def test_a_dask_worker_can_be_killed_midway(problem, client, tmp_path):
    settings = GRID | {"rounds": 1500, "seeds": 1}
    victim, out = next(iter(client.run(os.getpid).values())), tmp_path / "out"

    def kill():
        wait_until(lambda: len(list(out.glob("checkpoints/[!.]*.npz"))) >= 2)
        os.kill(victim, signal.SIGKILL)

    killer = threading.Thread(target=kill)
    killer.start()
    address = client.scheduler.address
    sweep = eg.simulate(
        TOPOLOGIES, problem, executor=address, out=out, checkpoint_seconds=0, **settings
    )
    killer.join()
    client.wait_for_workers(2)
    assert victim not in client.run(os.getpid).values()
    assert_same_numbers(sweep, eg.simulate(TOPOLOGIES, eg.quadratic(), **settings))
    assert 2 <= len(problem.deliveries()) == len(set(problem.deliveries())) <= 3


def test_a_scheduler_that_does_not_answer_is_explained(monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(OSError, match="No Dask scheduler answers"):
            eg.simulate("ring:4", eg.quadratic(), executor=address)
        with pytest.raises(OSError, match="needs a certificate"):
            eg.simulate("ring:4", eg.quadratic(), executor=address.replace("tcp", "tls"))


def test_a_scheduler_without_the_package_is_explained():
    script = """
import sys, distributed
sys.modules["eigengossip"] = None
own = distributed.LocalCluster(n_workers=0, processes=False, protocol="tcp", host="127.0.0.1",
                               dashboard_address=None)
print(own.scheduler_address, flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as bare:
        try:
            with pytest.raises(OSError, match="not installed on the scheduler"):
                eg.simulate("ring:4", eg.quadratic(), executor=bare.stdout.readline().strip())
        finally:
            bare.kill()
