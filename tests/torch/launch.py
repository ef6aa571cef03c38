"""Start ranks that listen only on loopback."""

import sys

TORCHRUN_ENV = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "OMP_NUM_THREADS": "1"}


def torchrun(folder, world):
    """Its agent meets through a file, since torch's TCP store would listen on every interface. So must the ranks."""
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/agent"]
    launcher = [sys.executable, "-m", "torch.distributed.run"]
    return [*launcher, f"--nproc-per-node={world}", "--local-addr=127.0.0.1", *meeting]
