import pickle

import numpy as np
import pytest
import torch

import stoker
from stoker.sources import Mix, Table, TokenShards, write_tokens
from stoker.torch import DataLoader
from tests.support import run_script


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    write_tokens(folder / "a.bin", rng.integers(20, size=900))
    np.save(folder / "tokens.npy", rng.integers(20, size=(30, 17), dtype=np.int32))
    np.save(folder / "positions.npy", rng.integers(20, size=(30, 17), dtype=np.int32))
    tokens = TokenShards(folder / "a.bin", 16, "best_fit", 0, positions=True, cache_dir=folder / "cache")
    table = Table(folder)
    return {"tokens": tokens, "table": table, "mix": Mix([tokens, table], [2, 1])}


@pytest.mark.parametrize("name", ["tokens", "table", "mix"])
def test_every_loader_and_executor_gives_the_source_s_samples(sources, name):
    source = sources[name]
    loaders = [
        stoker.Loader(source, 8),
        stoker.Loader(source, 8, workers=2, executor="process"),
        stoker.Loader(source, 8, workers=1, start="clean"),
        stoker.Loader(source, 8, workers=0, transform=dict),
        DataLoader(source, 8, num_workers=2),
        torch.utils.data.DataLoader(source, 8, num_workers=1),
    ]
    for loader in loaders:
        batches = list(loader)
        getattr(loader, "close", list)()
        for key in ("tokens", "positions"):
            assert isinstance(batches[0][key], np.ndarray if isinstance(loader, stoker.Loader) else torch.Tensor)
            rows = np.concatenate([np.asarray(batch[key]) for batch in batches])
            np.testing.assert_array_equal(rows, np.stack([sample[key] for sample in source]), strict=True)


def test_they_import_no_framework_and_grain_reads_and_resumes_them(sources, tmp_path):
    (tmp_path / "sources").write_bytes(pickle.dumps(sources))
    source = """
        import pickle, sys
        import numpy as np

        def load():
            with open("sources", "rb") as file:
                return pickle.load(file)

        assert all(len(each[:]["tokens"]) == len(each) for each in load().values())
        assert not {"torch", "jax", "pyarrow", "tensordict", "ml_dtypes"} & set(sys.modules)
        import grain, stoker.grain

        def start(kind, source, workers):
            sampler = grain.samplers.SequentialSampler(len(source))
            operations = [grain.transforms.Batch(8)]
            return iter(kind(data_source=source, sampler=sampler, operations=operations, worker_count=workers))

        for name, source in load().items():
            for kind, workers in [(grain.DataLoader, 0), (stoker.grain.DataLoader, 1)]:
                batches = start(kind, source, workers)
                first = next(batches)
                resumed = start(kind, load()[name], workers)
                resumed.set_state(batches.get_state())
                rows = np.concatenate([batch["tokens"] for batch in (first, *resumed)])
                assert np.array_equal(rows, source[:]["tokens"])
        print("read")
    """
    assert run_script(tmp_path, source).stdout == "read\n"
