"""Ranks share a run only if all of them open it, and the user's process group is untouched."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from cli_helpers import run_torchrun
from toys import create_linear_problem

import foveate
from foveate import FoveateError
from foveate.runs import distributed

USER_SCRIPT = """
import json, os, sys, time, torch, torch.distributed as dist
from pathlib import Path
import foveate
from foveate.runs import distributed
from foveate.runs.directory import RunDirectory

root, rank, results = Path(sys.argv[1]), int(os.environ["RANK"]), {}
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.Flatten(), torch.nn.Linear(108, 2))
images = torch.rand(4, 3, 6, 6)

def get_world_size(name, timeout):
    os.environ["FOVEATE_JOIN_TIMEOUT"] = str(timeout)
    with RunDirectory.open(root / name, "test", {}):
        return distributed.get_world_size()

results["all ranks, before"] = get_world_size("a", 300)
results["has default group"] = dist.is_initialized()
if rank == 0:
    results["one rank, before"] = get_world_size("b", 0.1)
dist.init_process_group("gloo")
parallel = torch.nn.parallel.DistributedDataParallel(model)
parallel(images).sum().backward()
if rank == 0:
    os.environ["FOVEATE_JOIN_TIMEOUT"] = "0.1"
    nested = torch.nn.Sequential(parallel)
    manifest = foveate.attack(images, nested, eps=0.5, effort="quick", out=root / "c")
    results["attacked"] = len(manifest)
dist.barrier()
parallel(images).sum().backward()
results["all ranks, after"] = get_world_size("a", 300)
results["separate directories"] = get_world_size(f"d{rank}", 0.1)

# Rank 1 comes after the timeout, while rank 0 still holds the directory.
if rank == 0:
    with RunDirectory.open(root / "e", "test", {}):
        dist.barrier()
        time.sleep(0.3)
else:
    dist.barrier()
    results["late"] = get_world_size("e", 300)

dist.all_reduce(total := torch.tensor(rank + 1))
(root / f"{rank}.json").write_text(json.dumps(results | {"total": int(total)}))
dist.barrier()  # after DDP, torch's Gloo threads outlive the group and may abort a prompt exit
dist.destroy_process_group()
"""


def test_runs_inside_a_user_process_group(tmp_path):
    (tmp_path / "job.py").write_text(USER_SCRIPT)
    run_torchrun(tmp_path, program=[tmp_path / "job.py"])
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    common = {"all ranks, before": 2, "has default group": False, "all ranks, after": 2}
    common |= {"separate directories": 1, "total": 3}
    assert first == common | {"one rank, before": 1, "attacked": 4}
    assert second == common | {"late": 1}


def test_job_that_torchrun_did_not_start_is_not_shared(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    model, images, labels = create_linear_problem(count=3)
    assert len(foveate.attack((images, labels), model, eps=0.5, effort="quick", out=tmp_path)) == 3
    assert not dist.is_initialized()


@pytest.fixture
def run_on_two_ranks(monkeypatch):
    """Runs a function on two ranks, which are threads with real Gloo connections."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")

    def run_rank(function, store, rank):
        with distributed.use_group(group := distributed.ProcessGroup(store, rank, 2)):
            return function(group)

    def run_both(function):
        store = dist.HashStore()
        with ThreadPoolExecutor(2) as pool:
            return [pool.submit(run_rank, function, store, rank) for rank in (0, 1)]

    return run_both


def test_gpus_reduce_through_a_private_backend_with_a_long_timeout(run_on_two_ranks, monkeypatch):
    monkeypatch.setattr(dist, "ProcessGroupNCCL", dist.ProcessGroupGloo, raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")

    def sum_ranks(group):
        backend = group.select_backend(torch.device("cuda", group.rank))
        backend.allreduce([total := torch.tensor(group.rank + 1)]).wait()
        return int(total), backend is group.gloo, backend.options._timeout

    assert [future.result() for future in run_on_two_ranks(sum_ranks)] == [
        (3, False, timedelta(7))
    ] * 2
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    assert [future.result()[:2] for future in run_on_two_ranks(sum_ranks)] == [(3, True)] * 2


def test_every_rank_raises_the_error_of_rank_zero(run_on_two_ranks):
    def raise_error():
        raise FoveateError("Invalid.")

    futures = run_on_two_ranks(lambda group: distributed.run_on_rank_zero(raise_error))
    assert [repr(future.exception()) for future in futures] == ["FoveateError('Invalid.')"] * 2


def test_failed_rank_does_not_leave_the_other_waiting(run_on_two_ranks):
    def divide_by_rank(group):
        return distributed.broadcast(1) / group.rank

    first, second = run_on_two_ranks(divide_by_rank)
    assert isinstance(first.exception(), ZeroDivisionError)
    assert isinstance(second.exception(), RuntimeError)
