from typing import Any

import pytest

from stoker.cli.tune.loaders import Setting, arguments_to_paste, build, kind_of


def test_a_rebuilt_grain_loader_keeps_its_data() -> None:
    grain = pytest.importorskip("grain")

    def make() -> Any:
        sampler = grain.samplers.IndexSampler(6, grain.sharding.NoSharding(), num_epochs=1)
        operations = [grain.transforms.Batch(3)]
        return grain.DataLoader(data_source=list(range(6)), sampler=sampler, operations=operations, worker_count=5)

    loader = build(make, Setting(0, 2))
    assert (loader.multiprocessing_options.num_workers, loader._read_options.num_threads) == (0, 2)
    assert [batch.tolist() for batch in loader] == [[0, 1, 2], [3, 4, 5]]


def test_a_rebuilt_grain_drop_in_keeps_its_engine_options() -> None:
    grain = pytest.importorskip("grain")
    from stoker.grain import DataLoader

    sampler = grain.samplers.IndexSampler(6, grain.sharding.NoSharding(), num_epochs=1)
    loader = build(lambda: DataLoader(data_source=list(range(6)), sampler=sampler, on_error="skip"), Setting(3))
    assert (loader.worker_count, loader.on_error) == (3, "skip")


def test_a_torch_loader_built_for_workers_runs_without_them() -> None:
    from torch.utils.data import DataLoader

    data: Any = [1, 2]
    loader = build(lambda: DataLoader(data, num_workers=1, timeout=9, persistent_workers=True), Setting(0))
    assert (kind_of(loader), loader.num_workers, [batch.item() for batch in loader]) == ("torch", 0, [1, 2])


def test_the_function_is_given_the_count() -> None:
    assert build(lambda n: [n], Setting(7)) == [7]
    assert build(lambda n, /: [n], Setting(7)) == [7]
    assert build(lambda size=1, *, num_workers=0: [size, num_workers], Setting(7)) == [1, 7]


def test_the_line_to_paste_uses_each_loader_s_own_names() -> None:
    assert arguments_to_paste("stoker", Setting(3, 2)) == "workers=3, threads_per_worker=2"
    assert arguments_to_paste("stoker.torch", Setting(3, 1)) == "num_workers=3, threads_per_worker=1"
    assert arguments_to_paste("grain", Setting(3, 2)).endswith("grain.ReadOptions(num_threads=2)")
    assert arguments_to_paste("torch", Setting(3, 2)).endswith("torch.set_num_threads(2)")


def test_a_torch_loader_with_stokers_worker_count_stays_on_the_engine() -> None:
    from torch.utils.data import DataLoader

    from stoker.torch import workers

    data: Any = [1, 2]
    options = build(lambda: DataLoader(data, num_workers=workers(on_error="skip")), Setting(3)).num_workers.options
    assert (options.workers, options.on_error) == (3, "skip")
