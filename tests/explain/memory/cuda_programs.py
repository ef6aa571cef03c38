"""Programs written for CUDA whose sizes are known, on a pretended GPU."""

import contextlib
import copy
import io
import pickle
import threading

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import stoker
import stoker.torch
from tests.explain.memory.cases import close, same, steps

MIB = 1 << 20
CUDA = torch.device("cuda:0")


def pretend(size="16GiB"):
    return stoker.explain(pretend_gpu=size)


def weights(model):
    return sum(each.nbytes for each in model.parameters())


def case_every_way_to_the_device_is_counted_exactly():
    host, array = torch.ones(MIB // 4), np.ones(MIB // 4, np.float32)
    ways = {
        "cuda": lambda: host.cuda(),
        "to": lambda: host.to("cuda:0", non_blocking=True),
        "to a number": lambda: host.to(0),
        "to a tensor": lambda: host.to(torch.empty(0, device="cuda")),
        "keyword": lambda: host.to(device=CUDA),
        "type_as": lambda: host.type_as(torch.empty(0, device=0)),
        "type": lambda: host.type(torch.cuda.FloatTensor),
        "legacy": lambda: torch.cuda.FloatTensor(array),
        "tensor": lambda: torch.tensor(array, device="cuda"),
        "as_tensor": lambda: torch.as_tensor(array, device="cuda"),
        "new_tensor": lambda: torch.empty(0, device="cuda").new_tensor(array),
        "copy_": lambda: torch.empty(MIB // 4, device="cuda").copy_(host),
        "foreach": lambda: (torch._foreach_copy_(made := [torch.empty(MIB // 4, device=0)], [host]), *made)[1],
        "converted on the host": lambda: host.double().to("cuda", torch.float32),
        "inference": torch.inference_mode()(lambda: host.cuda().reshape(2, -1)),
    }
    with pretend() as run:
        for name, way in ways.items():
            with run.step(name):
                moved = way()
            same((name, moved.device, moved.is_cuda, moved.is_cpu), (name, CUDA, True, False))
            assert moved.to("cuda") is moved.cuda() is torch.as_tensor(moved, device=0) is moved
            del moved
    for name, step in steps(run).items():
        same((name, step.to_device, step.from_device, step.live), (name, MIB, 0, MIB))


def case_every_way_back_is_counted_exactly():
    with pretend() as run:
        there = torch.ones(1024, device="cuda")
        ways = {
            "cpu": (there.cpu, 4096),
            "numpy": (lambda: there.to("cpu").numpy(), 4096),
            "tolist": (there.tolist, 4096),
            "copy_": (lambda: torch.empty(1024).copy_(there), 4096),
            "save": (lambda: torch.save(there, io.BytesIO()), 4096),
            "item": (lambda: there.sum().item(), 4),
            "bool": (lambda: bool(there.any()), 1),
        }
        for name, (way, _) in ways.items():
            with run.step(name):
                way()
    same({name: step.from_device for name, step in steps(run).items()}, {name: way[1] for name, way in ways.items()})


def case_factories_and_operators_stay_on_the_device_without_a_copy():
    with pretend() as run:
        x = torch.randn(64, 64, device="cuda", generator=torch.Generator("cuda").manual_seed(1))
        made = [torch.zeros_like(x), x.new_ones(3), x.new(3), torch.arange(5, device=x.device), x @ x, x.T, x.half()]
        made += [copy.deepcopy(x), nn.functional.one_hot(x.argmax(1)), nn.Linear(2, 2, device="cuda").weight]
        made += [x.to_sparse(), torch.ops.aten.ones([2], device=CUDA), x * torch.tensor(2.0), *x.sort()]
        with torch.device("cuda"):
            made += [torch.ones(3), nn.Embedding(3, 3).weight]
        x[0] = 1.0
        same([each.device for each in made], [CUDA] * len(made))
        assert not any(
            each.is_cuda for each in (torch.ones(2), torch.zeros_like(x, device="cpu"), torch.FloatTensor(2))
        )
        assert "cuda:0" in repr(x)
        assert torch.ones(2, device="meta").is_meta
        assert pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros
    same(sum(step.to_device for step in run.report().steps), 0)


def case_a_training_step_holds_weights_gradients_and_optimizer_state():
    model = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 256))
    size, x = weights(model), torch.randn(128, 512)
    with pretend() as run:
        with run.step("model"):
            optimizer = torch.optim.Adam(model.cuda().parameters())
        with run.step("forward"):
            loss = model(x.cuda()).square().mean()
        with run.step("backward"):
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        with run.step("update"):
            optimizer.step()
        with run.step("zero"):
            optimizer.zero_grad()
        close(torch.cuda.memory_allocated(), 3 * size, 0.2)
    found, saved = steps(run), 4 * 128 * (512 + 1024 + 256)
    same([(step.to_device, step.from_device) for step in found.values()], [(size, 0), (x.nbytes, 0), *[(0, 0)] * 3])
    close(found["forward"].live, saved)
    close(found["backward"].live, size - saved)
    same((found["update"].live, found["zero"].live, found["zero"].freed), (2 * size, -size, size))
    close(run.report().now["live"], 3 * size)


def case_training_gives_the_numbers_of_the_cpu():
    def train(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten(), nn.LazyLinear(5))
        model.to(device)(torch.zeros(2, 3, 8, 8, device=device))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            x, y = torch.randn(4, 3, 8, 8).to(device), torch.randint(5, (4,)).to(device)
            loss = nn.functional.cross_entropy(checkpoint(model, x, use_reentrant=False), y)
            loss.backward()
            optimizer.step()
        assert all(each.grad.device.type == device for each in model.parameters())
        return loss.item()

    with pretend():
        pretended = train("cuda")
    close(pretended, train("cpu"), 1e-5)


def case_recurrent_and_attention_models_keep_their_gradients_on_the_device():
    with pretend() as run:
        embed, lstm, gru = nn.Embedding(9, 8), nn.LSTM(8, 8, batch_first=True), nn.GRU(8, 8)
        attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        model = nn.ModuleList([embed, lstm, gru, attention]).to(0)
        with run.step("step"):
            x = embed(torch.ones(2, 5, dtype=torch.long, device="cuda"))
            out = gru(attention(lstm(x)[0]))[0]
            (out[:, -1].sum() + out.gather(1, torch.zeros_like(out).long()).sum()).backward()
        packed = nn.utils.rnn.pack_padded_sequence(x.detach(), [5, 3], batch_first=True)
        padded, lengths = nn.utils.rnn.pad_packed_sequence(lstm(packed)[0])
        same((padded.device, lengths.is_cuda), (CUDA, False))
        same({each.grad.device for each in model.parameters()}, {CUDA})
    same((steps(run)["step"].to_device, steps(run)["step"].from_device), (0, 0))


def case_autocast_halves_activations_and_the_scaler_scales():
    with pretend() as run:
        model, x = nn.Linear(64, 64).cuda(), torch.randn(32, 64, device="cuda")
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(init_scale=8.0)
        before = model.weight.detach().clone()
        with torch.autocast("cuda"):
            assert torch.is_autocast_enabled()
            out = model(x)
        with torch.autocast(device_type="cuda", dtype=torch.bfloat16):
            same(checkpoint(model, x, use_reentrant=False).dtype, torch.bfloat16)
        with run.step("update"):
            scaler.scale(out.float().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        same((out.dtype, model(x).dtype, scaler.get_scale()), (torch.float16, torch.float32, 8.0))
        assert not torch.equal(before, model.weight)
    same(steps(run)["update"].from_device, 4)


def case_a_gradient_crosses_back_to_a_host_parameter():
    with pretend() as run:
        weight = torch.ones(256, requires_grad=True)
        with run.step("both ways"):
            (weight.cuda() * 2).sum().backward()
        same((weight.grad.is_cuda, weight.grad[0].item()), (False, 2))
    same((steps(run)["both ways"].to_device, steps(run)["both ways"].from_device), (1024, 1024))


def case_loaders_with_workers_pin_and_copy_on_their_threads():
    data = TensorDataset(torch.ones(64, 256))
    with pretend() as run:
        for kind in (DataLoader, stoker.torch.DataLoader):
            with run.step(kind.__module__):
                for (x,) in kind(data, 16, num_workers=1, pin_memory=True):
                    assert x.is_pinned() and x.cuda(non_blocking=True).is_cuda
        with run.step("device="), stoker.Loader(np.ones((64, 256), np.float32), 16, device="cuda") as loader:
            same({x.device for x in loader}, {CUDA})
        with run.step("thread"):
            thread = threading.Thread(target=data.tensors[0].cuda)
            thread.start()
            thread.join()
    same([step.to_device for step in run.report().steps], [64 * 1024] * 4)


def case_a_dataset_that_turns_to_the_device_late_is_still_followed():
    class Late(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.ones(256).cuda() * 2 if index > 4 else torch.ones(256)

    with pretend() as run, run.step("epoch"):
        batches = list(DataLoader(Late()))
        same([batch.is_cuda for batch in batches], [False] * 5 + [True] * 3)
    same((steps(run)["epoch"].to_device, sum(each.count for each in run.report().alive)), (3 * 1024, 8))


def case_queries_answer_for_the_card():
    with pretend("1GiB"):
        cuda = torch.cuda
        same((cuda.is_available(), cuda.device_count(), cuda.current_device()), (True, 1, 0))
        same(cuda.get_device_properties(0).total_memory, 1 << 30)
        cuda.set_device(0), cuda.manual_seed_all(0), cuda.set_rng_state(cuda.get_rng_state())
        start, end, side = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True), cuda.Stream()
        start.record()
        with cuda.device(0), cuda.stream(side), cuda.nvtx.range("work"), torch.random.fork_rng():
            x = torch.empty(30 * MIB, dtype=torch.uint8, device=torch.accelerator.current_accelerator())
        cuda.current_stream().wait_stream(side), end.record(), cuda.synchronize()
        assert start.elapsed_time(end) > 0
        del x
        same((cuda.memory_allocated(), cuda.max_memory_allocated(), cuda.memory_reserved()), (0, 30 * MIB, 30 * MIB))
        cuda.empty_cache(), cuda.reset_peak_memory_stats()
        same((cuda.memory_reserved(), cuda.max_memory_allocated(), cuda.mem_get_info()[1]), (0, 0, 1 << 30))
        try:
            torch.ones(1).to("cuda:1")
        except RuntimeError as error:
            assert "Only cuda:0" in str(error)
        else:
            raise AssertionError("a second card was accepted")


def case_checkpoints_wrappers_and_compilers_run():
    with pretend() as run:
        model, file = nn.Linear(32, 32).cuda(), io.BytesIO()
        torch.save(model.state_dict(), file)
        file.seek(0)
        with run.step("load"):
            state = torch.load(file, map_location="cuda")
        same(state["weight"].device, CUDA)
        x = torch.ones(2, 32)
        same(nn.DataParallel(model)(x).device, CUDA)
        same(torch.compile(model, fullgraph=True)(x.cuda()).device, CUDA)
        same(torch.jit.script(_padded)(x.cuda()).device, CUDA)
    same((steps(run)["load"].to_device, steps(run)["load"].live), (weights(model), weights(model)))


def case_older_and_rarer_ways_to_ask_for_cuda_run():
    with pretend():
        rank = torch.cuda.current_device()
        same(torch.device(rank), CUDA)
        with torch.device(rank):
            x = torch.ones(1, 2, 4, 8)
        same((x.device, torch._C._len_torch_function_stack()), (CUDA, 0))
        torch.set_default_tensor_type("torch.cuda.FloatTensor")
        made = torch.ones(1)
        torch.set_default_tensor_type(torch.FloatTensor)
        same((made.is_cuda, torch.ones(1).is_cuda), (True, False))
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.EFFICIENT_ATTENTION):
            assert nn.functional.scaled_dot_product_attention(x, x, x).is_cuda
        generator = torch.Generator("cuda")
        assert torch.rand(2, generator=generator, device=generator.device).is_cuda
        same(copy.deepcopy(generator).get_state().tolist(), generator.get_state().tolist())
        same(torch.cuda.memory_stats()["num_alloc_retries"], 0)
        assert torch.export.export(nn.Linear(8, 2).cuda(), (x,)).module()(x).is_cuda


def case_dropout_keeps_a_byte_for_each_element():
    with pretend() as run:
        x = torch.ones(MIB, device="cuda", requires_grad=True)
        with run.step("dropout"):
            out = nn.Dropout(0.5)(x)
        same(out.unique().tolist(), [0, 2])
        assert torch.jit.script(nn.Dropout())(x).is_cuda
    same(steps(run)["dropout"].live, 4 * MIB + MIB)


def case_an_encoder_evaluates_padded_input_through_nested_tensors():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=padding)
        with stoker.explain():
            assert torch.equal(model(x, src_key_padding_mask=padding), expected)
        with pretend():
            out = model.cuda()(x.cuda(), src_key_padding_mask=padding.cuda())
            assert out.is_cuda and torch.equal(out.cpu(), expected)


def _padded(x):
    return x + torch.zeros(32, device=x.device)


def case_the_line_that_overflows_is_named_and_the_script_goes_on():
    with pretend("100MiB") as run:
        first = torch.empty(60 * MIB, dtype=torch.uint8, device="cuda")
        second = torch.empty_like(first)
        third = torch.empty_like(second)
        del third
    report = run.report()
    same((report.overflow.code, report.overflow.needed), ("second = torch.empty_like(first)", 120 * MIB))
    same((report.overflow.certain, report.peak["live"]), (True, 180 * MIB))
    same([finding.code for finding in report.findings], ["gpu-overflow"])
    same(len(report.at_peak), 3)
    assert f"would overflow at {report.overflow.line}" in str(report)


def case_a_tensor_too_large_for_this_machine_still_names_the_overflow():
    with contextlib.suppress(RuntimeError), pretend("16GB") as run:
        torch.empty(1 << 55, dtype=torch.uint8, device="cuda")
    same((run.report().overflow.request, run.report().pretend_gpu), (1 << 55, 16 << 30))


def case_an_overflow_that_rests_on_estimates_says_so():
    for mib, expected in ((500, False), (900, True)):
        with pretend("1GiB") as run:
            torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")
        same(("may overflow" in str(run.report()), bool(run.report().overflow)), (expected, expected))


def case_growing_batches_are_cache_and_kept_results_are_a_leak():
    with pretend() as run:
        for length in range(1, 9):
            batch = torch.empty(length * 12 * MIB, dtype=torch.uint8, device="cuda")
        for _ in range(8):
            batch = torch.empty(MIB, dtype=torch.uint8).cuda()
        kept = []
        for _ in range(8):
            kept.append(batch.clone())
    growing, steady, leaking = run.report().loops
    same((growing.growth, steady.growth, leaking.growth), ("cache", "none", "leak"))
    same((steady.passes, steady.to_device, steady.live_peak, leaking.growth_per_pass), (8, MIB, MIB, MIB))


def case_torch_is_as_it_was_afterwards():
    before = dict(vars(torch.Tensor)), torch.zeros, torch.Generator, threading.Thread.start
    with pretend():
        x = torch.ones(2).cuda()
        torch.set_default_device(torch.device(0))
        with torch.device(x.device):
            assert torch.ones(1).is_cuda
    same(torch.get_default_device().type, "cpu")
    same((dict(vars(torch.Tensor)), torch.zeros, torch.Generator, threading.Thread.start), before)
    same((x.device.type, torch._C._len_torch_dispatch_stack()), ("cpu", 0))


def case_dgl_copies_structure_now_and_features_when_they_are_read():
    import stoker.dgl  # noqa: F401

    # isort: split
    import dgl

    edges, random = 40_000, np.random.default_rng(0)
    graph = dgl.graph(tuple(random.integers(1000, size=(2, edges))), num_nodes=1000)
    graph.ndata["x"] = torch.ones(1000, 64)
    with pretend() as run:
        with run.step("move"):
            moved = graph.to("cuda")
        with run.step("read"):
            same((moved.device, moved.ndata["x"].device, graph.device.type), (CUDA, CUDA, "cpu"))
        with run.step("edges"):
            ends = moved.edges()
        with run.step("csc"):
            moved.in_edges(torch.zeros(1, dtype=torch.long, device="cuda"))
        with run.step("back"):
            same((ends[0].device, moved.cpu().device.type), (CUDA, "cpu"))
        with run.step("free"):
            del moved, ends
        same(graph.formats()["created"], ["coo"])
        with run.step("host graph"):
            sampler = dgl.dataloading.NeighborSampler([2])
            for _, _, blocks in dgl.dataloading.DataLoader(
                graph, torch.arange(64), sampler, device="cuda", batch_size=32
            ):
                same((blocks[0].device, blocks[0].srcdata["x"].device), (CUDA, CUDA))
    found, coo, csc = steps(run), 16 * edges, 16 * edges + 8 * 1001
    same([found[name].to_device for name in ("move", "read", "edges", "csc")], [coo, 256_000, 0, 0])
    same([found[name].live for name in ("move", "read", "edges", "csc")], [coo, 256_000, 0, csc])
    same((found["back"].from_device, found["free"].live), (coo + csc, -coo - csc - 256_000))
    assert found["host graph"].to_device > 64 * 256
