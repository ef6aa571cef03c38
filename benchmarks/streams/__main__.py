"""Measure streams of Parquet, JSONL and tar shards beside datasets, WebDataset, Zephon and LitData.

For a quick look at one case: --case parquet --peers datasets --setting "0 workers, iter" --repeats 1
"""

from benchmarks.harness import parser_for, run_cases
from benchmarks.streams.cases import CASES
from benchmarks.streams.field import PEERS


def main() -> None:
    parser = parser_for("streams", __doc__, CASES, seconds=1.0)
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS), help="default: all")
    parser.add_argument("--setting", nargs="+", default=[], metavar="TEXT", help="search only settings with such names")
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="divide the rows in a shard by N")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a hub's model, or a tokenizer.json")
    run_cases(parser, CASES)


if __name__ == "__main__":
    main()
