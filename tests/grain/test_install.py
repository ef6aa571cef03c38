"""install(), and stoker run over a script that uses Grain."""

import subprocess
import sys
import textwrap

import grain
import pytest

import stoker.grain
from stoker.grain.prefetch import PrefetchDataset
from tests.grain.pipelines import Apply, loader_of


@pytest.fixture
def install():
    yield stoker.grain.install
    stoker.grain.uninstall()


def test_it_takes_loaders_that_exist_and_datasets_from_then_on_until_it_is_undone(install):
    loader = loader_of(range(4), Apply(lambda x: 6 // (2 - x)), kind=grain.DataLoader)
    dataset = grain.MapDataset.range(4).to_iter_dataset()
    install(on_error="skip", start="fork", workers=5, timeout=30)
    with pytest.warns(stoker.StokerWarning):
        assert list(loader) == [3, 6, -6]
    prefetched = dataset.mp_prefetch(options=grain.MultiprocessingOptions(2), sequential_slice=True)
    assert (list(prefetched), prefetched.report().workers) == ([0, 2, 1, 3], 2)
    stoker.grain.uninstall()
    assert not isinstance(dataset.mp_prefetch(), PrefetchDataset)
    assert type(iter(loader)) is grain.DataLoaderIterator


def test_a_loader_that_builds_its_own_pipeline_is_left_alone(install):
    class Negated(grain.DataLoader):
        def _create_dataset(self):
            return super()._create_dataset().map(lambda x: -x)

    install()
    assert list(loader_of(range(3), kind=Negated)) == [0, -1, -2]


def test_bad_options_are_refused_at_once(install):
    with pytest.raises(ValueError, match="start"):
        install(start="spawn")


def test_stoker_run_takes_an_unchanged_script_and_sums_it_up(tmp_path):
    script = """\
        import sys
        assert "grain" not in sys.modules
        import grain.python as grain
        import jax, os, orbax.checkpoint as ocp

        options = grain.MultiprocessingOptions(2)
        dataset = grain.MapDataset.range(12).to_iter_dataset().batch(3).mp_prefetch(options)
        print([each.tolist() for each in dataset])
        print([each.tolist() for each in grain.load(range(4), num_epochs=1, batch_size=2)])
        on_device = grain.experimental.device_put(dataset, jax.devices()[0])
        batches = iter(on_device)
        print(isinstance(next(batches), jax.Array), "torch" in sys.modules)
        with ocp.CheckpointManager(os.path.abspath("checkpoints")) as manager:
            manager.save(1, args=grain.PyGrainCheckpointSave(batches))
            manager.wait_until_finished()
            next(batches)
            manager.restore(1, args=grain.PyGrainCheckpointRestore(batches))
        print([each.tolist() for each in batches])
        del batches  # Grain's thread prefetch prints an error if it lives until the exit.
        """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    command = [sys.executable, "-m", "stoker", "run", "--workers", "auto", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    batches = [[0, 2, 4], [1, 3, 5], [6, 8, 10], [7, 9, 11]]
    assert done.stdout.splitlines() == [str(batches), "[[0, 1], [2, 3]]", "True False", str(batches[1:])]
    assert "stoker: mp_prefetch of BatchIterDataset at train.py:8: taken" in done.stderr
    assert "stoker: DataLoader of range at train.py:9: taken, 2 batches" in done.stderr
    assert "Traceback" not in done.stderr
