import collections
import contextlib

import pytest
import torch

import stoker
import stoker.torch
from stoker.sharing import arrays
from tests.support import run_script

CURE = r"model = stoker\.share\(model\)"


def load(function, count, **options):
    with stoker.Loader(range(count), None, transform=function, **options) as loader:
        return list(loader)


def test_a_transformer_that_has_run_gives_workers_what_it_gives_its_owner():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    real = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval()
    tokens = torch.randint(50, (24, 2, 7))
    expected = torch.stack([real(input_ids=each).pooler_output for each in tokens])
    model = stoker.share(real, independent_rows=True)

    def embed(indices):
        inputs = transformers.BatchEncoding({"input_ids": tokens[indices[0]]}).to(model.device)
        output = model(**inputs, output_hidden_states=True)
        assert output[1] is output.pooler_output and not output.pooler_output.requires_grad
        assert output.hidden_states[-1].shape == (2, 7, model.config.hidden_size)
        return output.pooler_output

    loader = stoker.torch.DataLoader(range(24), collate_fn=embed, num_workers=4)
    torch.testing.assert_close(torch.stack(list(loader)), expected.detach())


class Encoding(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(2, 3, device="meta"))

    def get_encoder(self):
        return self.layers[0]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_workers_usual_device_code_leaves_the_model_on_its_device(workers):
    real = Encoding()
    model = stoker.share(real)

    def use(_):
        first = next(model.parameters())
        model.to(first.device).to("cpu:0", torch.float64).to(device=model.device).cpu()
        sizes = [each.numel() for each in model.get_encoder().to("cpu").parameters()]
        return str(first.device), str(model.device), first.dtype, sizes

    assert load(use, 1, workers=workers) == [("cpu", "cpu", torch.float64, [6, 3])]
    assert real.layers[0].weight.is_meta


def test_the_model_runs_on_the_gpu_that_its_rank_had_chosen(monkeypatch):
    chosen = []
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "current_device", lambda: 3)
        model = stoker.share(lambda _: chosen.pop())
    monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext(chosen.append(index)))
    assert load(model, 1, workers=1) == [3]


def test_every_tensor_among_the_arguments_is_moved_and_the_callers_stay():
    inputs = collections.UserDict(ids=torch.zeros(2), names=["a", "b"])
    (moved, pair), named = arrays.to_device(((inputs, (torch.zeros(1), 3)), {"mask": torch.ones(2)}), "meta")
    assert moved["ids"].is_meta and pair[0].is_meta and named["mask"].is_meta
    assert (type(moved), moved["names"], pair[1], inputs["ids"].is_cpu) == (collections.UserDict, ["a", "b"], 3, True)


def test_a_jax_model_answers_in_numpy_so_that_workers_start_no_backend(tmp_path):
    run_script(
        tmp_path,
        """
        import sys
        import jax, numpy as np, stoker

        weights = jax.numpy.arange(3.0)
        model = stoker.share(jax.jit(lambda x: {"y": x * weights}))
        use = lambda i: (model(np.full(3, i))["y"].tolist(), "jax" in sys.modules)
        with stoker.Loader(range(2), None, transform=use, workers=1) as loader:
            assert list(loader) == [([0, 0, 0], False), ([0, 1, 2], False)]
        """,
    )


def test_a_forked_worker_that_meets_cuda_is_told_the_cure(monkeypatch):
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)  # As after a parent that has used CUDA.
    with pytest.raises(RuntimeError, match=f"(?s){CURE}.*Cannot re-initialize CUDA"):
        load(lambda _: torch.cuda.init(), 1, workers=1, start="fork")


def test_other_errors_are_not_blamed_on_a_gpu():
    with pytest.raises(RuntimeError) as caught:
        load(lambda _: torch.zeros(2) @ torch.zeros(3), 1, workers=1)
    assert "stoker.share" not in str(caught.value)


class OnCuda(torch.Tensor):
    device = torch.device("cuda:0")


def test_a_cuda_model_is_refused_by_name_before_a_clean_start():
    model = torch.nn.Linear(1, 1)
    model.register_buffer("scale", torch.ones(1).as_subclass(OnCuda))
    with pytest.raises(stoker.NotPicklable, match=f"(?s)transform's variable model.*scale.* is on cuda:0.*{CURE}"):
        load(lambda i: model(torch.ones(1)), 1, workers=1, start="clean")


@pytest.mark.gpu
@pytest.mark.parametrize("start", ["fork", "clean"])
def test_a_cuda_model_fails_with_the_cure_and_the_cure_works(tmp_path, start):
    run_script(
        tmp_path,
        f"""
        import pytest, torch, stoker

        model = real = torch.nn.Linear(4, 2).cuda()
        rows = torch.randn(16, 3, 4)
        use = lambda i: model(rows[i].to(getattr(model, "device", "cpu")))
        with pytest.raises(RuntimeError, match="stoker.share"):
            list(stoker.Loader(range(16), None, transform=use, workers=3, start={start!r}))
        model = stoker.share(real, independent_rows=True)
        results = list(stoker.Loader(range(16), None, transform=use, workers=3, start={start!r}))
        torch.testing.assert_close(torch.stack(results), real(rows.cuda()).detach().cpu())
        """,
    )
