"""A Grain program that reads llm.c token shards whole and packs them by hand. Only the loader's import is changed.

    python examples/grain_shards/train.py FOLDER

If FOLDER has no shards, a few small ones are made there. For new code, stoker.sources.TokenShards does the packing.
"""

import argparse
from pathlib import Path

import grain
import jax
import jax.numpy as jnp
import numpy as np
from absl import flags
from grain.multiprocessing import SharedMemoryArray

from stoker.grain import DataLoader

BOS = 50256
HEADER_WORDS = 256
MAGIC, VERSION = 20240520, 1


class LoadShard(grain.transforms.Map):
    def map(self, path):
        with open(path, "rb") as file:
            magic, version, count = np.frombuffer(file.read(4 * HEADER_WORDS), "<i4")[:3].tolist()
            if (magic, version) != (MAGIC, VERSION):
                raise ValueError(f"{path} is not a shard of 16-bit tokens.")
            tokens = SharedMemoryArray((count,), np.uint16)
            if file.readinto(tokens) != tokens.nbytes:
                raise ValueError(f"{path} is shorter than its header says.")
        return {"path": path, "tokens": tokens, "starts": np.flatnonzero(tokens == BOS)}


def packed(shard, batch_size, seq_len):
    """Batches of rows that each begin with a document. What a row cuts off is dropped."""
    tokens, starts, rows, at = shard["tokens"], shard["starts"], [], 0
    while at < len(starts) and starts[at] + seq_len < len(tokens):
        rows.append(tokens[starts[at] : starts[at] + seq_len + 1])
        at = np.searchsorted(starts, starts[at] + seq_len + 1)
        if len(rows) == batch_size:
            yield np.stack(rows).astype(np.int32)
            rows = []


@jax.jit
def train_step(counts, batch):
    """A unigram model stands in for a real one."""
    targets = batch[:, 1:]
    return counts.at[targets].add(1.0), -jnp.log(counts[targets] / counts.sum()).mean()


def make_shards(folder, shards=4, length=200_000):
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for number in range(shards):
        tokens = np.where(rng.random(length) < 1 / 500, BOS, rng.zipf(1.3, length) % BOS)
        header = np.zeros(HEADER_WORDS, "<i4")
        header[:3] = MAGIC, VERSION, length
        (folder / f"train_{number:06}.bin").write_bytes(header.tobytes() + tokens.astype("<u2").tobytes())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--seq-len", type=int, default=1024)
    args = parser.parse_args()
    flags.FLAGS.mark_as_parsed()  # Grain's own loader needs this where absl does not run the program.
    if not any(args.folder.glob("*.bin")):
        make_shards(args.folder)

    counts = jnp.ones(BOS + 1)
    paths = grain.sources.SharedMemoryDataSource(sorted(map(str, args.folder.glob("*.bin"))))
    try:
        loader = DataLoader(
            data_source=paths,
            sampler=grain.samplers.SequentialSampler(len(paths)),
            operations=[LoadShard()],
            worker_count=args.workers,
            worker_buffer_size=1,
        )
        for shard in loader:
            losses = []
            for batch in packed(shard, args.batch_size, args.seq_len):
                counts, loss = train_step(counts, batch)
                losses.append(float(loss))
            shard["tokens"].unlink_on_del()
            print(f"{Path(shard['path']).name}: {len(losses)} batches, loss {sum(losses) / max(1, len(losses)):.4f}")
    finally:
        paths.close()
        paths.unlink()


if __name__ == "__main__":
    main()
