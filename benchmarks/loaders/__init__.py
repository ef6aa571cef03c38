"""Throughput, latency, memory and import time of stoker's loader, beside torch's, SPDL's and Grain's."""
