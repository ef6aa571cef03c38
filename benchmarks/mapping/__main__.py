"""Measure stoker.map beside datasets.map, with the caches of both off."""

from benchmarks.harness import parser_for, run_cases
from benchmarks.mapping.cases import CASES


def main() -> None:
    parser = parser_for("mapping", __doc__, CASES)
    parser.add_argument("--sentences", type=int, default=768, help="for the transformer (default: %(default)s)")
    run_cases(parser, CASES)


if __name__ == "__main__":
    main()
