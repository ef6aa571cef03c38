import statistics

from tests.tuning.machines import score


def test_on_200_machines_the_controller_is_close_to_the_best_count_and_within_memory() -> None:
    scores = sorted((score(seed) for seed in range(200)), key=lambda score: score.share_of_best)
    assert statistics.median(score.share_of_best for score in scores) >= 0.98
    assert scores[0].share_of_best >= 0.90, scores[0]
    assert [score for score in scores if score.share_of_memory > 1] == []
