"""Score the tuner on seeded, simulated machines, against the best fixed count on each."""

import statistics
from concurrent.futures import ProcessPoolExecutor

from tests.tuning.machines import score

SEEDS = {"which the rules were developed on": range(200), "which they were not": range(400, 800)}


def main() -> None:
    print("| seeds | median (target 98%) | worst (target 90%) | machines under 90% | peak memory over the limit |")
    print("|---" * 5 + "|")
    with ProcessPoolExecutor() as pool:
        for remark, seeds in SEEDS.items():
            scores = list(pool.map(score, seeds))
            shares = [each.share_of_best for each in scores]
            print(
                f"| {seeds[0]} to {seeds[-1]}, {remark} | {statistics.median(shares):.1%} | {min(shares):.1%} "
                f"| {sum(share < 0.9 for share in shares)} | {max(each.share_of_memory for each in scores):.3f}x |"
            )


if __name__ == "__main__":
    main()
