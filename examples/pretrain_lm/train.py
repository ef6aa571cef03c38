"""Pretrain a small language model straight from a weighted mix of Parquet and JSONL shards.

    torchrun --nproc-per-node 2 train.py run --tokenizer gpt2 --data web/ 3 --data "code/*.jsonl.zst" 1

Kill it at any moment and run it again, on any number of ranks or with plain python: it goes on from its last
checkpoint, with the same global batches.
"""

import argparse
import os
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from tokenizers import Tokenizer
from torch import nn

import stoker
from stoker.torch import DataLoader

WIDTH, HEADS = 64, 2
LEARNING_RATE = 3e-3
IGNORED = -100


class Model(nn.Module):
    def __init__(self, vocabulary: int, seq_len: int) -> None:
        super().__init__()
        self.token, self.position = nn.Embedding(vocabulary, WIDTH), nn.Embedding(seq_len, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
        self.out = nn.Linear(WIDTH, vocabulary)

    def forward(self, tokens: torch.Tensor, segment_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        visible = (segment_ids[:, :, None] == segment_ids[:, None, :]).tril()  # Earlier tokens of the same document.
        x = self.token(tokens) + self.position(positions)
        return self.out(self.layer(x, ~visible.repeat_interleave(HEADS, 0)))


def make_stream(args: argparse.Namespace, tokenizer: Tokenizer) -> stoker.Stream:
    end = tokenizer.token_to_id(args.end_token)
    if end is None:
        raise SystemExit(
            f"The tokenizer has no token {args.end_token}. Name the one that ends a text with --end-token."
        )

    def has_text(row: dict) -> bool:
        return bool(row["text"])

    def tokenize(rows: dict[str, list]) -> list[list[int]]:
        return [[*each.ids, end] for each in tokenizer.encode_batch_fast(rows["text"], add_special_tokens=False)]

    sources = [stoker.stream(paths, columns="text").shuffle(args.seed).repeat() for paths, _ in args.data]
    documents = stoker.mix(sources, [float(weight) for _, weight in args.data])
    return documents.filter(has_text).map(tokenize, batch_size=256).pack(args.seq_len)


def total(value: torch.Tensor) -> torch.Tensor:
    """Over all ranks."""
    value = value.detach().clone()
    if dist.is_initialized():
        dist.all_reduce(value)
    return value


def loss_of(model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """This rank's share of the mean over the global batch's tokens, so that the number of ranks makes no difference."""
    segments = batch["segment_ids"]
    follows = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] != 0)
    targets = batch["tokens"][:, 1:].long().masked_fill(~follows, IGNORED)
    logits = model(**batch)[:, :-1].flatten(0, 1)
    summed = nn.functional.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED, reduction="sum")
    return summed / total(follows.sum())


def merged_state(loader: DataLoader) -> dict:
    """Each rank knows its place only in the shards that it reads."""
    if not dist.is_initialized():
        return loader.state_dict()
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, loader.state_dict())
    return stoker.merge_states(states)


def save(path: Path, contents: dict) -> None:
    """One file, renamed into place, so that the weights and the loader's state always belong together."""
    torch.save(contents, partial := path.with_suffix(".partial"))
    os.replace(partial, path)


def main(args: argparse.Namespace) -> None:
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if args.batch_size % world:
        raise SystemExit(f"{world} ranks cannot share --batch-size {args.batch_size} equally.")
    if world > 1:
        dist.init_process_group("gloo", args.init_method, rank=rank, world_size=world)
    is_file = os.path.isfile(args.tokenizer)
    tokenizer = Tokenizer.from_file(args.tokenizer) if is_file else Tokenizer.from_pretrained(args.tokenizer)
    torch.manual_seed(args.seed)
    model = Model(tokenizer.get_vocab_size(), args.seq_len)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    args.run.mkdir(parents=True, exist_ok=True)
    checkpoint, done = args.run / "checkpoint.pt", 0
    with DataLoader(make_stream(args, tokenizer), args.batch_size // world, num_workers="auto") as loader:
        if checkpoint.exists():
            saved = torch.load(checkpoint)
            done = saved["step"]
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            loader.load_state_dict(saved["loader"])
        parallel = nn.parallel.DistributedDataParallel(model) if world > 1 else model
        for step, batch in zip(range(done + 1, args.steps + 1), loader, strict=False):
            loss = loss_of(parallel, batch)
            optimizer.zero_grad()
            (loss * world).backward()  # The ranks' gradients are averaged.
            optimizer.step()
            if step % args.save_every == 0:
                states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                states |= {"loader": merged_state(loader), "step": step}
                if rank == 0:
                    save(checkpoint, states)
            checksum = torch.tensor(sum(zlib.crc32(row.numpy()) for row in batch["tokens"]))
            line = f"step {step}: loss {total(loss):.5f}, batch {int(total(checksum)):x}, {world} rank(s)"
            if rank == 0:
                print(line, flush=True)
    if world > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="the folder for the checkpoint")
    parser.add_argument(
        "--data",
        nargs=2,
        action="append",
        required=True,
        metavar=("PATHS", "WEIGHT"),
        help='a folder, glob or URL of shards with a "text" column, and its weight in documents; repeat it to mix',
    )
    parser.add_argument("--tokenizer", required=True, help="a tokenizer.json, or a name on the Hugging Face Hub")
    parser.add_argument("--end-token", default="<|endoftext|>")
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=16, help="over all ranks together")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--init-method", default="env://", help="how the ranks meet, as init_process_group takes it")
    main(parser.parse_args())
