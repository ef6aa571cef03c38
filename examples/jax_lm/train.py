"""Train a small transformer on token shards, with each batch split over all devices.

Kill it at any moment and run it again: it goes on from its last checkpoint, to the same losses.
On a CPU, XLA_FLAGS=--xla_force_host_platform_device_count=4 gives JAX four devices.
"""

import argparse
import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import stoker
from stoker.sources import TokenShards, write_tokens

WIDTH = 32
LEARNING_RATE = 0.3


def make_shards(folder: Path, vocabulary: int, bos_id: int) -> None:
    """Documents that count upwards, each in steps of its own size."""
    rng = np.random.default_rng(0)
    for number in range(2):
        counts = (rng.integers(vocabulary) + rng.integers(1, 4) * np.arange(rng.integers(4, 40)) for _ in range(200))
        write_tokens(folder / f"{number}.bin", ([bos_id, *(each % vocabulary)] for each in counts))


def initial_weights(vocabulary: int, seq_len: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    shapes = {"token": (vocabulary, WIDTH), "position": (seq_len, WIDTH), "qkv": (WIDTH, 3 * WIDTH)}
    shapes |= {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH), "out": (WIDTH, vocabulary)}
    return {name: rng.normal(0, WIDTH**-0.5, shape).astype(np.float32) for name, shape in shapes.items()}


def loss_of(weights: dict[str, jax.Array], batch: dict[str, jax.Array]) -> jax.Array:
    tokens, segments = batch["tokens"], batch["segment_ids"][:, :-1]
    x = weights["token"][tokens[:, :-1]] + weights["position"][batch["positions"][:, :-1]]
    query, key, value = jnp.split(jax.nn.standardize(x) @ weights["qkv"], 3, axis=-1)
    visible = jnp.tril(segments[:, :, None] == segments[:, None, :])  # Earlier tokens of the same document.
    x += jax.nn.softmax(jnp.where(visible, query @ key.mT * WIDTH**-0.5, -jnp.inf)) @ value
    x += jax.nn.gelu(jax.nn.standardize(x) @ weights["up"]) @ weights["down"]
    predicted = jax.nn.log_softmax(jax.nn.standardize(x) @ weights["out"])
    return -jnp.take_along_axis(predicted, tokens[:, 1:, None], axis=-1).mean()


@jax.jit
def train_step(weights: dict[str, jax.Array], batch: dict[str, jax.Array]) -> tuple[dict[str, jax.Array], jax.Array]:
    loss, gradients = jax.value_and_grad(loss_of)(weights, batch)
    return jax.tree.map(lambda weight, gradient: weight - LEARNING_RATE * gradient, weights, gradients), loss


def save(path: Path, weights: dict[str, jax.Array], progress: dict[str, object]) -> None:
    """One file, renamed into place, so that the weights and the loader's state always belong together."""
    np.savez(partial := path.with_suffix(".partial.npz"), progress=json.dumps(progress), **weights)
    os.replace(partial, path)


def main(args: argparse.Namespace) -> None:
    args.run.mkdir(parents=True, exist_ok=True)
    checkpoint = args.run / "checkpoint.npz"
    if args.shards is None and not checkpoint.exists():
        make_shards(args.run / "shards", args.vocabulary - 1, args.bos_id)
    source = TokenShards(
        args.shards or args.run / "shards", args.seq_len, "best_fit", args.bos_id, segment_ids=True, positions=True
    )
    mesh = Mesh(np.array(jax.devices()), ["data"])
    by_rows, everywhere = NamedSharding(mesh, PartitionSpec("data")), NamedSharding(mesh, PartitionSpec())
    with stoker.Loader(source, args.batch_size, shuffle=True, drop_last=True, device=by_rows) as loader:
        if not len(loader):
            raise SystemExit(f"{source} cannot fill one batch. Lower --batch-size.")
        weights, step = initial_weights(args.vocabulary, args.seq_len), 0
        if checkpoint.exists():
            weights = dict(np.load(checkpoint))
            progress = json.loads(weights.pop("progress").item())
            step = progress["step"]
            loader.load_state_dict(progress["loader"])
        weights = jax.device_put(weights, everywhere)
        print(f"{source}\nstarting after step {step}, {len(loader)} steps an epoch")
        while step < args.steps:
            for batch in loader:
                weights, loss = train_step(weights, batch)
                step += 1
                if step % args.save_every == 0:
                    save(checkpoint, weights, {"step": step, "loader": loader.state_dict()})
                print(f"step {step}: loss {loss:.7f} on {len(batch['tokens'].devices())} devices", flush=True)
                if step == args.steps:
                    break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the folder for the checkpoint")
    parser.add_argument("--shards", help="a folder or a glob (default: made-up shards in the run's folder)")
    parser.add_argument("--vocabulary", type=int, default=64, help="50257 for GPT-2's tokens")
    parser.add_argument("--bos-id", type=int, default=63, help="50256 for GPT-2's tokens")
    parser.add_argument("--seq-len", type=int, default=32)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save-every", type=int, default=20)
    main(parser.parse_args())
