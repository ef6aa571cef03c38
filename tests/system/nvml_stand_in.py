"""A small ``libnvidia-ml.so.1`` for the real nvidia-ml-py to load. It answers from a file that a test rewrites."""

import os
from pathlib import Path

from tests.support import compile_library

UNKNOWN = 2**64 - 1
SOURCE = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
typedef unsigned long long bytes;
struct process { unsigned pid; bytes used; unsigned instances[2]; };
struct gpu { char uuid[64], name[64]; bytes total; unsigned count; struct process held[32]; };
enum { NOT_FOUND = 6, TOO_SMALL = 7, NO_DRIVER = 9, LOST = 15 };
static struct gpu gpus[16];
static int count;

static int load(void) {
    FILE *file = fopen(getenv("NVML_STAND_IN"), "r");
    if (!file) return NO_DRIVER;
    struct gpu *gpu = gpus;
    for (; fscanf(file, "%s %s %llu %u", gpu->uuid, gpu->name, &gpu->total, &gpu->count) == 4; gpu++)
        for (unsigned i = 0; i < gpu->count; i++) fscanf(file, "%u %llu", &gpu->held[i].pid, &gpu->held[i].used);
    count = gpu - gpus;
    return fclose(file);
}
int nvmlInitWithFlags(unsigned flags) { return load(); }
int nvmlDeviceGetCount_v2(unsigned *out) { int code = load(); *out = count; return code; }
int nvmlDeviceGetHandleByIndex_v2(unsigned i, struct gpu **out) { *out = gpus + i; return gpus[i].total ? 0 : LOST; }
int nvmlDeviceGetHandleByUUID(const char *uuid, struct gpu **out) {
    for (*out = gpus; *out < gpus + count; ++*out) if (!strcmp((*out)->uuid + 3, uuid + 3)) return 0;
    return NOT_FOUND;
}
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(struct gpu *slice, struct gpu **out) { *out = slice; return 0; }
int nvmlDeviceGetUUID(struct gpu *gpu, char *out, unsigned size) { strcpy(out, gpu->uuid); return 0; }
int nvmlDeviceGetName(struct gpu *gpu, char *out, unsigned size) { strcpy(out, gpu->name); return 0; }
int nvmlDeviceGetMemoryInfo(struct gpu *gpu, bytes *out) {
    out[0] = gpu->total, out[2] = 0;
    for (unsigned i = 0; i < gpu->count; i++) if (~gpu->held[i].used) out[2] += gpu->held[i].used;
    out[1] = out[0] - out[2];
    return 0;
}
int nvmlDeviceGetComputeRunningProcesses_v3(struct gpu *gpu, unsigned *size, struct process *out) {
    unsigned room = *size;
    *size = gpu->count;
    if (room < gpu->count) return TOO_SMALL;
    if (out) memcpy(out, gpu->held, gpu->count * sizeof *out);
    for (unsigned i = 0; out && i < gpu->count; i++) if (!out[i].pid) out[i].used = ~0ull;
    return 0;
}
"""


def build(folder):
    """The environment of a process that is to see the GPUs given to ``describe``. Until then it finds no driver."""
    compile_library(Path(folder, "libnvidia-ml.so.1"), SOURCE)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    return {"LD_LIBRARY_PATH": path, "NVML_STAND_IN": str(Path(folder, "gpus.txt"))}


def describe(folder, *held, total=16 << 30):
    """One ``{pid: bytes}`` for each GPU, or None for one that has fallen off the bus. Pid 0 is given no size."""
    lines = []
    for number, holders in enumerate(held):
        pairs = [f"{pid} {used}" for pid, used in (holders or {}).items()]
        lines.append(f"GPU-{number}abc Stand-in {0 if holders is None else total} {len(pairs)} {' '.join(pairs)}\n")
    Path(folder, "gpus.new").write_text("".join(lines))
    Path(folder, "gpus.new").replace(Path(folder, "gpus.txt"))
