"""Every test and benchmark that needs a GPU. On the device "cpu", each is rehearsed at a tiny size."""
