import psutil
import pytest

from tests.app.api.support import batches_of, together
from tests.support.faulty import Model, error_of
from tests.support.server import wait_for, write_mar

pytestmark = pytest.mark.slow

RANKS = """
    import os, time
    import torch
    import torch.distributed as dist

    class Handler:
        def initialize(self, context):
            dist.init_process_group("gloo")
            self.rank = int(os.environ["LOCAL_RANK"])

        def handle(self, data, context):
            job = data[0]["body"]
            if job["do"] == "all_fail" or (job["do"] == "fail" and self.rank == 1):
                raise ValueError("bad input")
            if job["do"] == "die" and self.rank == 1:
                os._exit(7)
            if job["do"] == "hang" and self.rank == 1:
                time.sleep(3600)
            pids = torch.zeros(dist.get_world_size(), dtype=torch.int64)
            pids[self.rank] = os.getpid()
            dist.all_reduce(pids)
            return [pids.tolist()] if self.rank == 0 else None
"""
TWO = {"parallelType": "tp", "torchrun": {"nproc-per-node": 2}, "deviceType": "cpu"}


@pytest.fixture(scope="module")
def model(server):
    return Model(server, RANKS, responseTimeout=4, **TWO)


def assert_rebuilt_together(model, old):
    assert not set(model.answer()) & set(old)
    wait_for(lambda: not any(map(psutil.pid_exists, old)), "the old ranks to be gone")


def test_one_worker_is_two_ranks_that_both_see_the_request(model):
    pids = model.answer()
    assert len(set(pids)) == 2
    assert [worker["pid"] for worker in model.describe()["workers"]] == pids[:1]


def test_ranks_that_all_raise_carry_on(model):
    pids = model.answer()
    assert "ValueError" in error_of(model.ask("all_fail"), 503)
    assert model.answer() == pids


@pytest.mark.parametrize(("do", "status", "cause"), [("fail", 503, "bad input"), ("die", 500, "with code 7")])
def test_one_failing_rank_is_named_and_all_are_rebuilt(model, do, status, cause):
    pids = model.answer()
    assert model.ask(do).status_code == status
    assert f"{cause} [rank 1]" in model.last_failure()["message"]
    assert_rebuilt_together(model, pids)


def test_one_ranks_refusal_of_a_batch_is_quoted_to_no_client(deploy):
    source = RANKS.replace('raise ValueError("bad input")', "raise PredictionException(str(data), 422)")
    model = deploy(f"\n    from ts.utils.util import PredictionException{source}", **TWO, **batches_of(2))
    for response in together(lambda n: model.ask("fail", n=n), ["private", "hello"]):
        assert "private" not in error_of(response, 422)
    model.wait_logged("private")


def test_a_hang_shows_where_each_rank_was(model):
    pids = model.answer()
    error_of(model.ask("hang"), 504)
    assert_rebuilt_together(model, pids)
    first, second = model.last_failure()["traceback"].split("Rank 1:")
    assert "dist.all_reduce(pids)" in first
    assert "time.sleep(3600)" in second


def test_a_rank_that_dies_without_traffic_is_noticed(model):
    pids = model.answer()
    psutil.Process(pids[1]).kill()
    wait_for(lambda: not psutil.pid_exists(pids[0]), "rank 0 to follow")
    assert_rebuilt_together(model, pids)


def test_a_pipeline_gives_requests_to_rank_zero_alone(deploy, tmp_path):
    source = """
        import os

        def handle(data, context):
            if data:
                open(data[0]["body"]["folder"] + "/" + os.environ["RANK"], "w").close()
                return [os.environ["WORLD_SIZE"]]
    """
    assert deploy(source, **TWO | {"parallelType": "pp"}).answer(folder=tmp_path) == 2
    assert [file.name for file in tmp_path.iterdir()] == ["0"]


def test_a_pipeline_does_not_wait_for_a_stage_that_has_died(deploy, gate):
    source = f"""
        import os, threading, time

        def die_at_the_gate():
            while not os.path.exists({str(gate)!r}):
                time.sleep(0.02)
            os.remove({str(gate)!r})
            os._exit(7)

        def handle(data, context):
            if os.environ["RANK"] == "1":
                threading.Thread(target=die_at_the_gate).start()
            elif data:
                open({str(gate)!r}, "w").close()
                time.sleep(3600)
    """
    model = deploy(source, **TWO | {"parallelType": "pp"})
    error_of(model.ask(), 500)
    assert "exited with code 7 [rank 1]" in model.last_failure()["message"]


def test_a_rank_that_cannot_load_fails_the_registration_at_once(server):
    source = """
        import os, time

        def handle(data, context):
            if os.environ["RANK"] == "1":
                raise OSError("no shard")
            time.sleep(3600)
    """
    write_mar(server.store / "shards.mar", source, config=TWO)
    assert "no shard [rank 1]" in error_of(server.register("shards.mar", initial_workers=1), 500)


def test_several_nodes_are_refused(server):
    write_mar(server.store / "nodes.mar", RANKS, config=TWO | {"torchrun": {"nnodes": 2}})
    assert "nnodes" in error_of(server.register("nodes.mar"), 400)
