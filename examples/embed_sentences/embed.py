"""Embed sentences of uneven length with a transformer that the function holds in a closure.

With `dataset.map(embed, batched=True, batch_size=32, num_proc=4)`, each process gets a copy of the model.
`stoker.map` takes the same arguments and keeps one. The text is Python's own language reference.
"""

import argparse
import itertools
import random
import re
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from transformers import AutoModel, AutoTokenizer

import stoker

MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def sentences(count: int) -> Dataset:
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    parts = {each for text in paragraphs for each in re.split(r"(?<=\.) (?=[A-Z])", text)}
    found = sorted(
        each for each in parts if re.fullmatch(r"[A-Z][a-z][^|>]{8,240}\.", each)
    )  # Prose, not code or tables.
    random.Random(0).shuffle(found)
    return Dataset.from_dict({"text": list(itertools.islice(itertools.cycle(found), count))})


def embedder(name: str) -> Callable[[dict], dict]:
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()

    def embed(batch: dict) -> dict:
        tokens = tokenizer(batch["text"], padding=True, truncation=True, max_length=128, return_tensors="pt")
        with torch.no_grad():
            states = model(**tokens).last_hidden_state
        mask = tokens["attention_mask"].unsqueeze(-1)
        return {"embedding": (states * mask).sum(1) / mask.sum(1)}

    return embed


def token_counter(name: str) -> Callable[[dict], int]:
    """For `sort_by`. Padding is in tokens, so this removes more of it than `sort_by="text"` does."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    return lambda row: len(tokenizer.tokenize(row["text"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--rows", type=int, default=1024)
    parser.add_argument("--num-proc", type=lambda text: text if text == "auto" else int(text), default=4)
    parser.add_argument("--sort", action="store_true", help="batch sentences of like length together")
    parser.add_argument("--output", help="a folder: the same command then goes on after a crash")
    parser.add_argument("--query", default="How do I catch an error?")
    args = parser.parse_args()

    dataset, embed = sentences(args.rows), embedder(args.model)
    query = embed({"text": [args.query]})["embedding"]
    began = time.perf_counter()
    embedded = stoker.map(
        dataset,
        embed,
        batched=True,
        batch_size=32,
        num_proc=args.num_proc,
        sort_by=token_counter(args.model) if args.sort else None,
        output=args.output,
    )
    print(f"{len(embedded)} sentences in {time.perf_counter() - began:.1f} s")
    batches = embedded.with_format("torch").iter(4096)
    scores = torch.cat([torch.cosine_similarity(batch["embedding"], query) for batch in batches])
    print(f"Nearest to {args.query!r}: {embedded[int(scores.argmax())]['text']}")


if __name__ == "__main__":
    main()
