"""What the programs of `check_nccl.py` share. `icclrun` starts them in an empty directory."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE


def report(figures: str) -> None:
    """Adds to the check's line."""
    if RANK == 0:
        print(f"result: {figures}", flush=True)


def shared_id(create: Callable[[], bytes]) -> bytes:
    """Returns the unique id that rank 0 creates."""
    path = Path("id")
    if RANK == 0:
        Path("draft").write_bytes(create())
        Path("draft").rename(path)
    while not path.exists():
        time.sleep(0.01)
    return path.read_bytes()


class Comparisons:
    """Collects the results that are wrong, so that one does not hide the others."""

    def __init__(self) -> None:
        self.count = 0
        self.wrong: list[str] = []

    def add(self, name: str, is_right: object) -> None:
        print(f"{name}: {'right' if is_right else 'WRONG'}", flush=True)
        self.count += 1
        if not is_right:
            self.wrong.append(name)

    def conclude(self) -> None:
        report(f"{self.count - len(self.wrong)} of {self.count} results are right")
        if self.wrong:
            raise SystemExit(f"wrong on rank {RANK}: {', '.join(self.wrong)}")
