"""A small CUDA runtime, preloaded under the real torch. Its four cards keep their memory on the host and run no kernel.

Like the real one, it makes a context at ``cudaSetDevice`` and at an allocation, counts the cards once, and is of no use
in a fork of a process that has started it. It writes down each start, context and allocation.
"""

import importlib.util
from pathlib import Path

import pytest

from tests.support import compile_library

SOURCE = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
enum { BAD_FORK = 3, NO_DEVICE = 100, BAD_DEVICE = 101 };
static int owner, count, contexts[4];
static __thread int current;

static void record(const char *what, long value) {
    FILE *log = fopen(getenv("CUDA_STAND_IN"), "a");
    fprintf(log, "%d %s %ld\n", getpid(), what, value);
    fclose(log);
}
static int start(void) {
    if (!owner) {
        const char *visible = getenv("CUDA_VISIBLE_DEVICES");
        owner = getpid(), count = visible ? (strlen(visible) + 1) / 2 : 4;
        record("start", count);
    }
    return owner != getpid() ? BAD_FORK : count ? 0 : NO_DEVICE;
}
static int context(void) {
    if (!start() && !contexts[current]++) record("context", current);
    return start();
}
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *active = contexts[device] > 0; return 0; }
static int nothing(void) { return 0; }
int cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version, long flags, int *status) {
    *out = strcmp(name, "cuDevicePrimaryCtxGetState") ? (void *)nothing : (void *)cuDevicePrimaryCtxGetState;
    if (status) *status = 0;
    return 0;
}
int cudaGetDeviceCount(int *out) { int code = start(); *out = count; return code; }
int cudaGetDevice(int *out) { *out = current; return start(); }
int cudaSetDevice(int device) { return start() ?: device >= count ? BAD_DEVICE : (current = device, context()); }
int cudaDriverGetVersion(int *out) { *out = 13000; return 0; }
int cudaGetLastError(void) { return 0; }
int cudaGetDeviceProperties(int *out, int device) { memset(out, 0, 400); out[90] = 9; /* major */ return start(); }
int cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0, *most = -1; return 0; }
int cudaDeviceCanAccessPeer(int *out, int device, int peer) { return *out = 0; }
int cudaStreamIsCapturing(void *stream, int *out) { return *out = 0; }
int cudaStreamGetCaptureInfo(void *stream, int *out) { return *out = 0; }
int cudaThreadExchangeStreamCaptureMode(int *mode) { return 0; }
int cudaStreamSynchronize(void *stream) { return context(); }
int cudaMalloc(void **out, size_t size) { record("malloc", size); *out = aligned_alloc(512, size); return context(); }
int cudaFree(void *memory) { free(memory); return context(); }
int cudaMemcpyAsync(void *to, const void *from, size_t size) { memcpy(to, from, size); return context(); }
"""


def build(folder):
    """The environment of a process that is to find the cards."""
    torch = importlib.util.find_spec("torch")
    if torch is None or not Path(torch.origin).parent.joinpath("lib/libc10_cuda.so").exists():
        pytest.skip("needs a torch that was built for CUDA")
    library = compile_library(Path(folder, "libcuda.so.1"), SOURCE)
    return {"LD_PRELOAD": library, "CUDA_STAND_IN": str(Path(folder, "cuda.txt")), "CUDA_VISIBLE_DEVICES": "0,1,2,3"}


def calls(folder, what):
    """By pid, the values of its calls of one kind: ``start``, ``context`` or ``malloc``."""
    found = {}
    for line in Path(folder, "cuda.txt").read_text().splitlines():
        pid, kind, value = line.split()
        if kind == what:
            found.setdefault(int(pid), []).append(int(value))
    return found
