"""Many ranks: equal numbers of batches, exact evaluation, and resuming at another world size."""

import itertools
import json
import os
import random
import socket
import subprocess
import sys
import textwrap

import pytest
from torch.utils.data import DistributedSampler

from stoker import Loader
from stoker.errors import StokerWarning
from stoker.torch import DataLoader
from tests.support import run_script

pytestmark = pytest.mark.filterwarnings("ignore:.*reads its stream again")


class Stream:
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(range(self.size))


def ranks_of(source, world, **options):
    return [Loader(source, shard=(rank, world), workers=0, **options) for rank in range(world)]


def read(loaders, count=None):
    return [[batch.tolist() for batch in itertools.islice(loader, count)] for loader in loaders]


def samples_in(ranks):
    return sorted(sample for batches in ranks for batch in batches for sample in batch)


def shapes(seed, count=40):
    chooser = random.Random(seed)
    return [(chooser.randrange(30), chooser.randint(1, 5), chooser.randint(1, 4)) for _ in range(count)]


@pytest.mark.parametrize("kind", [range, Stream])
@pytest.mark.parametrize("drop_last", [False, True])
def test_every_rank_gets_as_many_batches(kind, drop_last):
    for size, world, batch_size in shapes(0):
        loaders = ranks_of(kind(size), world, batch_size=batch_size, drop_last=drop_last)
        ranks = read(loaders)
        assert len({len(batches) for batches in ranks}) == 1
        assert kind is Stream or [len(loader) for loader in loaders] == [len(batches) for batches in ranks]
        if drop_last:
            assert samples_in(ranks) == list(range(size - size % (world * batch_size)))
        else:
            assert set(samples_in(ranks)) == set(range(size))
            assert len(samples_in(ranks)) < size + world


class SizedStream(Stream):
    def __len__(self):
        return self.size


@pytest.mark.parametrize("kind", [range, SizedStream])
def test_without_padding_each_sample_is_seen_exactly_once(kind):
    for size, world, batch_size in shapes(1):
        loaders = ranks_of(kind(size), world, batch_size=batch_size, pad=False, shuffle=kind is range)
        ranks = read(loaders)
        assert samples_in(ranks) == list(range(size))
        assert [len(loader) for loader in loaders] == [len(batches) for batches in ranks]


def test_no_sample_is_repeated_where_smaller_last_batches_keep_the_ranks_in_step():
    ranks = read(ranks_of(range(17), 4, batch_size=4))
    assert samples_in(ranks) == list(range(17))
    assert [len(batches) for batches in ranks] == [2] * 4


@pytest.mark.parametrize("kind", [range, Stream])
def test_a_state_resumes_at_other_world_sizes_with_no_sample_lost_or_repeated(kind):
    chooser = random.Random(2)
    for size in range(40, 60):
        seen, state = [], {}
        for count in (1, chooser.randint(0, 2), None):
            loaders = ranks_of(kind(size), chooser.randint(1, 4), batch_size=3, pad=False, shuffle=kind is range)
            for loader in loaders:
                loader.load_state_dict(state)
            seen += read(loaders, count)
            state = chooser.choice(loaders).state_dict()
        assert samples_in(seen) == list(range(size))


@pytest.mark.parametrize("kind", [range, Stream])
@pytest.mark.parametrize("batch_size", [1, 2])
def test_skipping_bad_samples_keeps_the_ranks_in_step(kind, batch_size):
    bad = {2, 3, 9, 20, 23}

    def check(sample):
        if sample in bad:
            raise OSError("unreadable")
        return sample

    with pytest.warns(StokerWarning, match="Skipped sample"):
        ranks = read(ranks_of(kind(24), 2, batch_size=batch_size, transform=check, on_error="skip"))
    assert len(ranks[0]) == len(ranks[1])
    assert set(samples_in(ranks)) == set(range(24)) - bad


def test_under_torchrun_the_ranks_stay_in_step_and_their_state_resumes_in_one_process(tmp_path):
    script = """
        import itertools, json, os, torch, torch.distributed as dist, stoker, stoker.torch

        class Flawed:
            def __len__(self):
                return 12

            def __getitem__(self, index):
                if index in (2, 3, 4):
                    raise OSError("unreadable")
                return index

        def in_step(batches):
            return [dist.barrier() or batch.tolist() for batch in batches]

        loader = stoker.Loader(range(25), 3, shuffle=True, workers=1)  # Before there is a process group.
        dist.init_process_group("gloo", f"file://{os.getcwd()}/group", rank=int(os.environ["RANK"]), world_size=2)
        sampler = torch.utils.data.DistributedSampler(Flawed(), shuffle=False)
        drop_in = stoker.torch.DataLoader(Flawed(), sampler=sampler, num_workers=1, on_error="skip")
        result = {
            "seen": in_step(itertools.islice(loader, 2)),
            "state": loader.state_dict(),
            "skipping": in_step(stoker.Loader(Flawed(), 2, on_error="skip", workers=1)),
            "drop-in": in_step(itertools.islice(drop_in, 3)),
            "drop-in state": drop_in.state_dict(),
        }
        drop_in.load_state_dict(result["drop-in state"])
        result["drop-in"] += in_step(drop_in)
        with open(f"{dist.get_rank()}.json", "w") as file:
            json.dump(result, file)
        dist.destroy_process_group()
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    # The ranks meet through files, since torch's TCP store would listen on every interface.
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path}/agent"]
    done = subprocess.run(
        [*torchrun, *meeting, "train.py"],
        cwd=tmp_path,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for name, count in (("skipping", 3), ("drop-in", 6)):
        assert [len(result[name]) for result in results] == [count] * 2
        assert set(samples_in(result[name] for result in results)) == set(range(12)) - {2, 3, 4}
    alone = Loader(range(25), 3, shuffle=True)
    alone.load_state_dict(results[1]["state"])
    assert samples_in([*(result["seen"] for result in results), *read([alone])]) == list(range(25))
    with pytest.raises(ValueError, match="world size 2"):
        DataLoader(range(12), sampler=DistributedSampler(range(12), 1, 0)).load_state_dict(results[0]["drop-in state"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_the_shard_follows_jax_processes(tmp_path):
    source = """
        import subprocess, sys

        port, *rank = sys.argv[1:]
        other = None if rank else subprocess.Popen([sys.executable, __file__, port, "1"])
        import jax, stoker

        address = f"127.0.0.1:{port}"
        jax.config.update("jax_cpu_collectives_implementation", None)
        jax.distributed.initialize(
            address, 2, len(rank), coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
        sys.stdout.write(f"{len(rank)} {[batch.tolist() for batch in stoker.Loader(range(8), 2)]}\\n")
        jax.distributed.shutdown()
        sys.exit(other and other.wait())
    """
    lines = run_script(tmp_path, source, free_port()).stdout.splitlines()
    assert sorted(lines) == ["0 [[0, 1], [4, 5]]", "1 [[2, 3], [6, 7]]"]
