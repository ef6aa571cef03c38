"""A stand-in for CUDA's streams, events and allocators that takes every liberty which CUDA's rules allow.

- Work is queued on its stream, and runs only when the host waits for it, or for work that waits for it.
- A freed block is handed out again at once on the stream that it was made on, unless it has been recorded on another
  that has not caught up. What is queued to overwrite such a block runs as soon as its stream runs at all.
- A pinned block is kept until the copies that use it have run. No other host memory is: a copy that was not waited
  for reads whatever is there by then, or rubbish if it has been freed.

So a missing wait, a missing ``record_stream`` and host memory recycled too early all give wrong values.
A tensor on the card is a CPU tensor underneath. It has no gradients, and only a dense one waits for anything.
"""

import contextlib
import functools
import math
import threading
import weakref
from collections import deque

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only

from stoker.device import cuda

RUBBISH = 0xA5
_TO, _EMPTY, _EMPTY_LIKE, _COPY = torch.Tensor.to, torch.empty, torch.empty_like, torch.Tensor.copy_
_plainly = torch._C.DisableTorchFunctionSubclass
_lock = threading.RLock()
_card = None


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = _card.resolve(device)
        self.queue = deque()
        self.queued = self.done = 0
        self.capturing = self._running = False
        _card.streams.append(self)

    def enqueue(self, work, overwrites=False):
        with _lock:
            self.queue.append((work, overwrites))
            self.queued += 1

    def run(self, until):
        with _lock:
            if self._running:
                return
            self._running = True
            try:
                while self.done < until or any(overwrites for _, overwrites in self.queue):
                    work = self.queue[0][0]
                    if isinstance(work, tuple):
                        other, place = work
                        other.run(place)
                        if other.done < place:
                            return
                    else:
                        with _plainly(), torch.no_grad():
                            work()
                    self.queue.popleft()
                    self.done += 1
            finally:
                self._running = False

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        if event.stream is not None:
            self.enqueue((event.stream, event.place))

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def query(self):
        return not self.queue

    def synchronize(self):
        self.record_event().synchronize()


class Event:
    stream = None

    def __init__(self, **flags):
        pass

    def record(self, stream=None):
        self.stream = stream or _card.current_stream()
        self.place = self.stream.queued

    def wait(self, stream=None):
        (stream or _card.current_stream()).wait_event(self)

    def query(self):
        return self.stream is None or self.stream.done >= self.place

    def synchronize(self):
        _card.waits.append(threading.current_thread().name)
        if self.stream is not None:
            self.stream.run(self.place)


class Block:
    """``stream`` is None for pinned memory."""

    def __init__(self, size, stream):
        self.memory, self.stream = np.full(size, RUBBISH, np.uint8), stream
        self.users, self.events = set(), []
        self.is_free = self.is_stale = False

    def free(self):
        self.events, self.users = [stream.record_event() for stream in self.users], set()
        self.is_free = self.is_stale = True

    def alias(self, tensor):
        """The tensor's memory, which does not keep the block from being freed."""
        return _over(self.memory, tensor)


def _over(memory, like):
    flat = torch.from_numpy(memory).view(like.dtype)
    return flat.as_strided(like.shape, like.stride(), like.storage_offset())


class OnCard(torch.Tensor):
    device = property(lambda self: self._device)
    is_cuda, is_cpu = True, False

    def record_stream(self, stream):
        if (block := _card.block_of(self)) is None:
            raise NotImplementedError("Could not run 'aten::record_stream' with these arguments")
        if stream is not block.stream:
            block.users.add(stream)

    def cpu(self):
        return _to(self, "cpu")

    def numpy(self):
        raise TypeError("can't convert a cuda tensor to numpy")

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        with _plainly():
            return _card.launch(function, (arguments, keywords or {}))


def _wrap(tensor, device):
    tensor.__class__, tensor._device = OnCard, device
    return tensor


def _unwrap(tensor):
    with _plainly():
        return tensor.detach() if isinstance(tensor, OnCard) else tensor


def _is_dense(tensor):
    with _plainly():
        return tensor.layout is torch.strided and not tensor.is_nested


class Card:
    def __init__(self):
        self.streams, self.blocks = [], {}
        self.waits = []
        """The name of the thread, each time that the host has waited for the card."""
        self.touched = set()
        """The numbers of the devices that a real driver would have made a context on."""
        self._thread = threading.local()
        self._defaults = {}

    def current_device(self):
        return getattr(self._thread, "device", 0)

    def set_device(self, device):
        self._thread.device = self.resolve(device).index

    def resolve(self, device):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        index = self.current_device() if index is None else index
        self.touched.add(index)
        return torch.device("cuda", index)

    def default_stream(self, device=None):
        with _lock:
            if (device := self.resolve(device)) not in self._defaults:
                self._defaults[device] = Stream(device)
            return self._defaults[device]

    def current_stream(self, device=None):
        return getattr(self._thread, str(self.resolve(device)), None) or self.default_stream(device)

    @contextlib.contextmanager
    def device(self, device):
        before = self.current_device()
        self.set_device(device)
        try:
            yield
        finally:
            self._thread.device = before

    @contextlib.contextmanager
    def stream(self, stream):
        current = self.current_stream()  # torch sets it again at the end, which touches the current device.
        stream = stream or current
        before = self.current_stream(stream.device)
        setattr(self._thread, str(stream.device), stream)
        try:
            with self.device(stream.device):
                yield
        finally:
            setattr(self._thread, str(stream.device), before)

    def synchronize(self, device=None):
        for stream in list(self.streams):
            stream.synchronize()

    def memory_reserved(self, device=None):
        return sum(len(block.memory) for block in self.blocks.values() if block.stream is not None)

    def block_of(self, tensor):
        with _plainly():
            return self.blocks.get(tensor.untyped_storage().data_ptr()) if _is_dense(tensor) else None

    def allocate(self, like, device=None):
        """With the layout that ``empty_like`` would choose. Without a device, it is pinned."""
        with _plainly():
            like = _EMPTY_LIKE(like, device="meta")
        size, stream = 512 * math.ceil(max(1, like.nbytes) / 512), device and self.current_stream(device)
        with _lock:
            spare = [each for each in self.blocks.values() if each.is_free and each.stream is stream]
            spare = [each for each in spare if len(each.memory) == size and all(map(Event.query, each.events))]
            block = spare[0] if spare else Block(size, stream)
            block.is_free, self.blocks[block.memory.ctypes.data] = False, block
        weakref.finalize(lease := block.memory.view(), block.free).atexit = False
        return _over(lease, like) if device is None else _wrap(_over(lease, like), stream.device)

    def later(self, tensor):
        """A function that gives the tensor's memory as it is by the time that it is called."""
        if (block := self.block_of(tensor)) is not None:
            alias = block.alias(tensor)
            return lambda: alias
        storage, layout = weakref.ref(tensor.untyped_storage()), _EMPTY(0, dtype=tensor.dtype)
        place = (tensor.storage_offset(), tensor.shape, tensor.stride())
        return lambda: layout.new_full(place[1], 99) if storage() is None else layout.set_(storage(), *place)

    def enqueue(self, stream, work, targets):
        blocks = [block for each in targets if (block := self.block_of(each)) and block.stream]
        stream.enqueue(work, overwrites=any(block.is_stale for block in blocks))
        for block in blocks:
            block.is_stale = False

    def copy(self, target, source, non_blocking):
        stream = self.current_stream((target if isinstance(target, OnCard) else source).device)
        for tensor in (target, source):
            if (block := self.block_of(tensor)) and block.stream is None:
                block.users.add(stream)
        with _plainly():
            ends = self.later(target), self.later(source)
        self.enqueue(stream, lambda: _COPY(ends[0](), ends[1]()), [target])
        if not non_blocking and isinstance(target, OnCard) != isinstance(source, OnCard):
            stream.synchronize()
        return target

    def launch(self, function, call):
        """Run it on tensors without data first, to learn what it makes. If it needs the data, the host waits."""
        inputs = [each for each in tree_flatten(call)[0] if isinstance(each, OnCard)]
        device, shadows = inputs[0].device, {}
        on_host = [each for each in tree_flatten(call)[0] if type(each) is torch.Tensor and each.dim()]
        if on_host and function.__name__ not in ("__getitem__", "__setitem__"):
            raise RuntimeError("Expected all tensors to be on the same device")

        def run(convert, kind=OnCard):
            arguments, keywords = tree_map_only(kind, convert, call)
            return function(*arguments, **keywords)

        try:
            made = run(lambda each: shadows.setdefault(id(each), _TO(_unwrap(each), "meta")), torch.Tensor)
        except (RuntimeError, TypeError):
            self.current_stream(device).synchronize()
            return tree_map_only(torch.Tensor, lambda each: _wrap(each, device), run(_unwrap))
        outputs = [each for each in tree_flatten(made)[0] if isinstance(each, torch.Tensor)]
        if not outputs and function.__name__ != "__repr__" and made is not None:
            return run(_unwrap)
        in_place = made is None or any(each._version for each in shadows.values())
        if not in_place and all(any(torch._C._is_alias_of(a, b) for b in shadows.values()) for a in outputs):
            return tree_map_only(torch.Tensor, lambda each: _wrap(each, device), run(_unwrap))
        results = [] if in_place else [self.allocate(each, device) for each in outputs]
        arguments, keywords = tree_map_only(OnCard, lambda each: self.later(each)(), call)
        targets = [self.later(each)() for each in results]

        def work():
            values = [each for each in tree_flatten(function(*arguments, **keywords))[0] if torch.is_tensor(each)]
            for target, value in zip(targets, values, strict=not in_place):
                _COPY(target, value)

        self.enqueue(self.current_stream(device), work, results)
        places = iter(results)
        return inputs[0] if in_place else tree_map(lambda each: next(places) if torch.is_tensor(each) else each, made)

    def is_pinned(self, tensor, device=None):
        return (block := self.block_of(tensor)) is not None and block.stream is None

    def pin_memory(self, tensor, device=None):
        return tensor if self.is_pinned(tensor) else _COPY(self.allocate(tensor), tensor)


def _is_cuda(device):
    return device is not None and (isinstance(device, int) or torch.device(device).type == "cuda")


def _to(tensor, *arguments, **keywords):
    arguments = [torch.device("cuda", each) if type(each) is int else each for each in arguments]
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **keywords)
    if not (isinstance(tensor, OnCard) or _is_cuda(device)):
        return _TO(tensor, *arguments, **keywords)
    device = tensor.device if device is None else _card.resolve(device) if _is_cuda(device) else device
    if device == tensor.device and dtype in (None, tensor.dtype):
        return tensor
    if not _is_dense(tensor):
        return _wrap(_unwrap(tensor).clone(), device) if _is_cuda(device) else _unwrap(tensor)
    like = _EMPTY_LIKE(_unwrap(tensor), dtype=dtype)
    target = _card.allocate(like, device) if _is_cuda(device) else _card.allocate(like) if non_blocking else like
    return _card.copy(target, tensor, non_blocking)


def _copy(target, source, non_blocking=False):
    on_card = isinstance(target, OnCard) or isinstance(source, OnCard)
    return _card.copy(target, source, non_blocking) if on_card else _COPY(target, source)


def _empty(original, *arguments, device=None, pin_memory=False, **keywords):
    if device is None and arguments and isinstance(arguments[0], OnCard):
        device = arguments[0].device
    if not (pin_memory or _is_cuda(device)):
        return original(*map(_unwrap, arguments), device=device, **keywords)
    like = original(*map(_unwrap, arguments), device="meta", **keywords)
    return _card.allocate(like, None if pin_memory else _card.resolve(device))


@contextlib.contextmanager
def installed():
    """For its length, ``"cuda"`` is the stand-in on every thread."""
    global _card
    _card = card = Card()
    names = ("current_device", "set_device", "device", "current_stream", "default_stream", "stream", "synchronize")
    replacements = {
        torch: {"empty": functools.partial(_empty, _EMPTY), "empty_like": functools.partial(_empty, _EMPTY_LIKE)},
        torch.Tensor: {
            "to": _to,
            "copy_": _copy,
            "cuda": lambda tensor, device=None, **keywords: _to(tensor, card.resolve(device), **keywords),
            "pin_memory": lambda *arguments: card.pin_memory(*arguments),
            "is_pinned": lambda *arguments: card.is_pinned(*arguments),
        },
        torch.cuda: {
            **{name: getattr(card, name) for name in (*names, "memory_reserved")},
            "Stream": Stream,
            "Event": Event,
            "is_available": lambda: True,
            "is_initialized": lambda: bool(card.touched),
            "is_current_stream_capturing": lambda: (
                card.current_device() in card.touched and card.current_stream().capturing
            ),
        },
        torch.accelerator: {
            "is_available": lambda: True,
            "current_accelerator": lambda **_: torch.device("cuda"),
            "current_device_index": card.current_device,
            "set_device_index": card.set_device,
        },
    }
    cuda.side_stream.cache_clear()
    try:
        with pytest.MonkeyPatch.context() as patch:
            for owner, members in replacements.items():
                for name, value in members.items():
                    patch.setattr(owner, name, value)
            yield card
    finally:
        cuda.side_stream.cache_clear()


@pytest.fixture
def stand_in():
    with installed() as card:
        yield card


@pytest.fixture(params=["stand-in", *(pytest.param(each, marks=pytest.mark.gpu) for each in ("trainer", "copies"))])
def keep_busy(request):
    """Runs the test on the stand-in and twice on a real card, where its value holds up a stream for some milliseconds.

    A slow trainer shows a block that is reused too early, and slow copies show a missing wait.
    """
    if request.param == "stand-in":
        with installed():
            yield lambda: None
        return
    side = cuda.side_stream(torch.device("cuda", torch.cuda.current_device()), torch.cuda.Stream)

    def hold_up():
        with torch.cuda.stream(side if request.param == "copies" else None):
            torch.cuda._sleep(20_000_000)

    yield hold_up
