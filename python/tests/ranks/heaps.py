"""Finds the library's shared heaps among this process's mappings."""

from pathlib import Path


def mapped(access):
    """The address ranges that have `access`: "rw" for this rank's buffers, "r-" for a peer's."""
    lines = [it.split() for it in Path("/proc/self/maps").read_text().splitlines()]
    bounds = [it[0] for it in lines if "/memfd:iccl-heap" in it and it[1].startswith(access)]
    return [range(*(int(bound, 16) for bound in it.split("-"))) for it in bounds]


def is_in_host_buffer(address):
    return any(address in addresses for addresses in mapped("rw"))
