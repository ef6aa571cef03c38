"""Ask a real worker a question. A clean start imports this module, so it must stay light."""

import stoker


class Calls:
    """A source whose samples are what a function returns."""

    def __init__(self, function, length=1):
        self.function = function
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def loader_of(function, length=1, **options):
    return stoker.Loader(Calls(function, length), **{"batch_size": None, "workers": 1, "start": "fork", **options})


def in_workers(function, length, **options):
    with loader_of(function, length, **options) as loader:
        return list(loader)


def in_worker(function, **options):
    return in_workers(lambda _: function(), 1, **options)[0]


def mapping_of(array):
    """The mode and the path of the mapping that holds an array."""
    address = array.__array_interface__["data"][0]
    with open("/proc/self/maps") as lines:
        for line in lines:
            span, mode, _, _, _, *path = line.split()
            low, high = (int(bound, 16) for bound in span.split("-"))
            if low <= address < high:
                return mode, " ".join(path)
    raise LookupError(address)


def mapping_count():
    with open("/proc/self/maps") as lines:
        return sum(1 for _ in lines)
