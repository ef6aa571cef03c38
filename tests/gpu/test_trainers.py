import pytest

from tests.support import run_script

pytestmark = pytest.mark.gpu


def test_workers_fork_and_are_replaced_under_a_live_nccl_group(tmp_path, rehearsable_device):
    source = """
        import datetime, os, signal, sys
        import pytest, torch, torch.distributed as dist
        import stoker, stoker.torch

        class Rows:
            def __len__(self):
                return 20_000
            def __getitem__(self, index):
                return torch.full((256,), float(index)), os.getpid()

        device = sys.argv[1]
        dist.init_process_group(
            "nccl" if device == "cuda" else "gloo",
            store=dist.FileStore("store", 1), rank=0, world_size=1, timeout=datetime.timedelta(seconds=30),
        )
        dist.all_reduce(torch.ones(1, device=device))  # The communicator and its threads start here.
        loader = stoker.torch.DataLoader(Rows(), 2, num_workers=2, start="fork", device=device)

        def epoch(kill_at, workers_to_see):
            workers = set()
            for at, (rows, pids) in enumerate(loader):
                dist.all_reduce(rows)
                assert (rows.device.type, rows.mean(1).tolist()) == (device, [2 * at, 2 * at + 1])
                workers.update(pids.tolist())
                if at == kill_at:
                    os.kill(int(pids[0]), signal.SIGKILL)
                if at > 20 and len(workers) == workers_to_see:
                    return workers
            raise AssertionError(f"Only {workers} made batches.")

        with pytest.warns(stoker.StokerWarning, match="SIGKILL"):
            assert os.getpid() not in epoch(10, 3)
        assert loader.report().deaths == 1
        assert os.getpid() not in epoch(None, 2)
        loader.close()
        dist.destroy_process_group()
        """
    loopback = {
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_NET_PLUGIN": "none",
    }
    run_script(tmp_path, source, rehearsable_device, env=loopback)


def test_lightning_trains_to_the_same_weights_as_with_torchs_loader(tmp_path, rehearsable_device):
    source = """
        import sys
        import lightning as L, torch
        from lightning.pytorch.plugins.environments import LightningEnvironment
        import stoker.torch

        device = sys.argv[1]

        class Model(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer, self.seen = torch.nn.Linear(4096, 1), []
            def training_step(self, batch, index):
                rows, ids = batch
                assert rows.device.type == device
                self.seen += ids.tolist()
                return self.layer(rows).square().mean()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 1e-4)

        def fit(kind, **options):
            L.seed_everything(0, workers=True)
            model, dataset = Model(), torch.utils.data.TensorDataset(torch.randn(64, 4096), torch.arange(64))
            L.Trainer(
                accelerator=device, devices=1, max_epochs=2, logger=False, enable_checkpointing=False,
                enable_progress_bar=False, enable_model_summary=False,
                plugins=[LightningEnvironment()],  # Or it starts MPI to look for a cluster, if mpi4py is there.
            ).fit(model, kind(dataset, 8, shuffle=True, num_workers=2, **options))
            return model

        expected = fit(torch.utils.data.DataLoader, pin_memory=True)
        for options in ({"pin_memory": True}, {"device": device}):
            model = fit(stoker.torch.DataLoader, **options)
            assert len(model.seen) == 128 and model.seen == expected.seen, options
            torch.testing.assert_close(model.state_dict(), expected.state_dict())
        """
    run_script(tmp_path, source, rehearsable_device)
