from tests.support import ROOT, run_script

PROGRAM = (ROOT / "examples" / "grain_shards" / "train.py").read_text()


def test_the_shard_program_prints_what_it_prints_under_grain_and_leaves_no_warning(tmp_path):
    original = PROGRAM.replace("from stoker.grain import", "from grain import")
    assert original.count("import DataLoader") == 1
    assert "from stoker" not in original
    ours = run_script(tmp_path, PROGRAM, "shards", "--workers", 2)
    theirs = run_script(tmp_path, original, "shards", "--workers", 0)
    assert ours.stdout == theirs.stdout
    losses = [float(line.split()[-1]) for line in ours.stdout.splitlines()]
    assert len(losses) == 4
    assert losses[-1] < losses[0]
    assert "resource_tracker" not in ours.stderr
