#!/usr/bin/env python3
"""Runs NCCL's clients, unchanged, on the drop-in libnccl.so.2. It needs one NVIDIA GPU.

The clients are those that this Python has. A check that lacks something is listed as skipped.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
REDUCTIONS = ["all_reduce", "reduce_scatter", "reduce"]
TRANSFERS = ["sendrecv", "alltoall", "alltoallv", "hypercube"]
TRANSFERS += ["all_gather", "broadcast", "gather", "scatter"]
# What nccl-tests means by `all` on Hopper and later, with fp8 and the sum with a scale.
TYPES, OPERATORS = 12, 6

Variables = dict[str, str]
Verdict = tuple[bool, str]
"""Whether a check has passed, and its figures."""

STOP = threading.Event()


def judge_results(status: int, output: str) -> Verdict:
    figures = re.findall(r"^result: (.*)", output, re.MULTILINE)
    return status == 0 and bool(figures), "; ".join(figures)


def judge_killed(status: int, output: str) -> Verdict:
    """torch ends its error with the text of `ncclGetLastError`."""
    named = re.search(r"(?i)last error:\s+(?:\[rank\d\]: )?(.*\brank 2\b.*)", output)
    return status != 0 and bool(named), f"torch says: {named[1][:150]}" if named else ""


def judge_nccl_tests(program: str, status: int, output: str) -> Verdict:
    rows = [line.split() for line in output.splitlines() if re.match(r" +\d+ +\d+ +[a-z]", line)]
    is_reduction = program in REDUCTIONS
    pairs = {(row[2], row[3] if is_reduction else "") for row in rows}
    # The columns `#wrong`, of the call out of place and of that in place.
    wrong = [row for row in rows if len(row) > 8 and {row[-5], row[-1]} - {"0", "N/A"}]
    figures = f"{len(rows)} rows, {len(pairs)} kinds, {len(wrong)} wrong"
    figures += "".join(sorted({f" {row[2]}/{row[3]}" for row in wrong}))
    is_complete = len(pairs) == TYPES * (OPERATORS if is_reduction else 1)
    has_concluded = bool(re.search(r"Out of bounds values *: 0 OK", output))
    return status == 0 and is_complete and has_concluded and not wrong, figures


@dataclass
class Check:
    name: str
    command: list[str]
    lacks: str = ""
    """What this host would need to run it."""
    path: str = "ipc"
    """The device path that our log must show. Empty if our library must not be in use."""
    variables: Variables = field(default_factory=dict)
    judge: Callable[[int, str], Verdict] = judge_results
    runs_alone: bool = False


def with_own_host_id(rank_variable: str) -> list[str]:
    """NCCL accepts several ranks on one GPU if it believes that they are on different nodes."""
    return ["sh", "-c", f'exec env NCCL_HOSTID=rank${rank_variable} "$@"', "sh"]


def icclrun(arguments: argparse.Namespace, ranks: int, *flags: str) -> list[str]:
    return [str(arguments.icclrun), "-n", str(ranks), "--grace", "2", *flags]


def python_checks(arguments: argparse.Namespace) -> Iterator[Check]:
    def check(name: str, module: str, ranks: int, words: str, *flags: str) -> Check:
        program, *rest = words.split()
        command = [*icclrun(arguments, ranks, "--no-pin", *flags), sys.executable]
        command += [str(ROOT / "scripts/nccl_clients" / f"{program}.py"), *rest]
        return Check(name, command, "" if importlib.util.find_spec(module) else module)

    yield check("jax-4", "jax", 4, "jax_collectives", "--nccl")
    for ranks in 4, 2:
        for mode in "fsdp2", "ddp":
            yield check(f"torch-{mode}-{ranks}", "torch", ranks, f"torch_training {mode}", "--nccl")

    killed = check("torch-killed-3", "torch", 3, "torch_training killed", "--nccl", "--keep-going")
    # torch's watchdog would wait a minute for a dump before it raises the error.
    killed.variables, killed.judge = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "200"}, judge_killed
    yield killed

    for name, is_on in {"collectives": "0", "non-blocking": "1"}.items():
        calls = check(f"torch-{name}-3", "torch", 3, "torch_collectives", "--nccl")
        calls.variables = {"TORCH_NCCL_USE_COMM_NONBLOCKING": is_on}
        yield calls

    for path in "ipc", "vendor":
        flags = ["--nccl", *with_own_host_id("RANK")] if path == "vendor" else ["--nccl"]
        same = check(f"reproducible-{path}-3", "torch", 3, "batch_sizes same", *flags)
        same.path = path
        same.variables = {"INFINICCL_REPRODUCIBLE": "1", "INFINICCL_DEVICE_PATH": path}
        yield same
    control = check(
        "reproducible-nccl-itself-3", "torch", 3, "batch_sizes", *with_own_host_id("RANK")
    )
    control.path = ""
    yield control

    mixed = check("beside-a-cpu-2", "torch", 2, "beside_a_cpu", "--nccl")
    mixed.command, mixed.path = [*mixed.command, str(arguments.libinfiniccl)], "staged"
    yield mixed
    yield check("cupy-3", "cupy", 3, "cupy_collectives", "--nccl")


def nccl_tests_checks(arguments: argparse.Namespace) -> Iterator[Check]:
    # MPI's launcher starts these, with the loader's variables that `icclrun --nccl` would set.
    names = ["LD_PRELOAD", "LD_LIBRARY_PATH"]
    command = [*icclrun(arguments, 1, "--nccl"), "printenv", *names]
    values = subprocess.check_output(command, text=True, timeout=60).splitlines()
    loader = [f"{name}={values[index]}" for index, name in enumerate(names)]
    launcher = shlex.split(arguments.mpiexec)

    def check(program: str, ranks: int, has_graphs: bool, path: str = "ipc") -> Check:
        files = (arguments.nccl_tests or ROOT).glob(f"{program}_perf*")
        file = max(files, default=None) if arguments.nccl_tests else None
        lacks = "--nccl-tests" if not file else "" if shutil.which(launcher[0]) else launcher[0]
        words = [*launcher, "-n", str(ranks)]
        if path == "vendor":
            words += with_own_host_id("{PMI_RANK:-$OMPI_COMM_WORLD_RANK}")
        words += ["env", *loader, str(file)]
        words += shlex.split("-d all -o all -b 260 -e 32M -f 256 -n 2 -w 0 -r 1")
        words += ["--cudagraph=2", "--local_register=1"] if has_graphs else []
        name = f"nccl-tests-{program}{'-graphs' * has_graphs}-{path}-{ranks}"
        variables = {"NCCL_TESTS_DEVICE": "0", "INFINICCL_DEVICE_PATH": path}
        return Check(name, words, lacks, path, variables, partial(judge_nccl_tests, program))

    yield check("all_reduce", 2, True, "vendor")
    for program in "all_reduce", "alltoall":
        yield check(program, 3, True)
    for program in REDUCTIONS + TRANSFERS:
        for has_graphs in False, True:
            yield check(program, 2, has_graphs)


def compiled_checks(arguments: argparse.Namespace) -> Iterator[Check]:
    command = [*icclrun(arguments, 3, "--no-pin", "--nccl"), str(arguments.cudarc)]
    yield Check("cudarc-3", command, "" if arguments.cudarc else "--cudarc")

    build_and_run = 'cc -O2 "$1" -o drop_in -ldl && shift && exec "$@"'
    command = ["sh", "-c", build_and_run, "sh", str(ROOT / "benchmarks/drop_in.c")]
    command += [*icclrun(arguments, 2, "--nccl"), "./drop_in", str(arguments.libinfiniccl)]
    yield Check("host-time-2", command, "" if shutil.which("cc") else "cc", runs_alone=True)


def execute(check: Check, log: Path, limit: float) -> int | None:
    """Returns the exit status, or None if the check has had to be ended."""
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    shared = {"CUDA_VISIBLE_DEVICES": first_gpu, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    shared |= {"INFINICCL_LOG": "info", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with log.open("w") as output, tempfile.TemporaryDirectory() as directory:
        print(shlex.join(check.command), file=output, flush=True)
        process = subprocess.Popen(
            check.command,
            cwd=directory,
            env={**os.environ, **shared, **check.variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        deadline = time.monotonic() + limit
        while time.monotonic() < deadline and not STOP.wait(0.05):
            if process.poll() is not None:
                return process.returncode
        # A launcher passes the first of these on to its ranks.
        for number in signal.SIGTERM, signal.SIGKILL:
            if process.poll() is None:
                os.killpg(process.pid, number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
        return None


def run(check: Check, arguments: argparse.Namespace) -> tuple[bool, str]:
    """Returns whether the check has failed, and what to print."""
    if check.lacks:
        return False, f"{check.name:44}skipped: needs {check.lacks}"
    if STOP.is_set():
        return True, f"{check.name:44}not run"
    start, log = time.monotonic(), arguments.logs / f"{check.name}.log"
    try:
        status = execute(check, log, arguments.timeout)
    except OSError as error:
        return True, f"{check.name:44}FAIL {error}"
    output = log.read_text(errors="replace")
    has_passed, figures = check.judge(1 if status is None else status, output)
    found = re.search(r"device path: (\w+)", output)
    if (path := found[1] if found else "") != check.path:
        has_passed, figures = False, f"the device path is {path or 'not in the log'}; {figures}"
    if status is None:
        has_passed, figures = False, f"did not end; {figures}"
    verdict = "pass" if has_passed else "FAIL"
    lines = [f"{check.name:44}{verdict}{time.monotonic() - start:5.0f} s  {figures}"]
    if not has_passed:
        tail = [line for line in output.splitlines() if " INFO " not in line][-arguments.tail :]
        lines += [f"    {line[:200]}" for line in tail]
    return not has_passed, "\n".join(lines)


def parse_arguments() -> argparse.Namespace:
    def existing(text: str) -> Path:
        if not os.path.exists(text):
            raise argparse.ArgumentTypeError(f"there is no {text}")
        return Path(os.path.abspath(text))

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("icclrun", type=existing, help="such as PREFIX/bin/icclrun")
    add("libinfiniccl", type=existing, help="such as PREFIX/lib/libinfiniccl.so")
    add("checks", nargs="*", help="the beginnings of names, or patterns (default: all)")
    add("--list", action="store_true", help="print the checks' names instead of running them")
    add("--nccl-tests", type=existing, metavar="DIR", help="its programs, built with MPI=1")
    add("--mpiexec", default="mpiexec", metavar="COMMAND", help="the launcher of that MPI")
    add(
        "--cudarc",
        type=existing,
        metavar="FILE",
        help="from `cargo build -p iccl-cudarc -F client`",
    )
    add("--jobs", type=int, default=5, help="how many checks run at once")
    add("--timeout", type=float, default=150, help="seconds for each check")
    add("--logs", type=Path, default=Path("nccl-logs"), metavar="DIR")
    add("--tail", type=int, default=12, help="how many lines of a failed check's log are shown")
    arguments = parser.parse_intermixed_args()
    if min(arguments.jobs, arguments.timeout, arguments.tail) <= 0 or not arguments.mpiexec.strip():
        parser.error("--jobs, --timeout and --tail must be positive, and --mpiexec not empty")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    kinds = [python_checks, compiled_checks, nccl_tests_checks]
    checks = [check for kind in kinds for check in kind(arguments)]
    for word in arguments.checks:
        if not any(fnmatch(check.name, f"{word}*") for check in checks):
            sys.exit(f"check_nccl.py: no check matches {word!r}; --list has the names")
    words = arguments.checks or [""]
    checks = [it for it in checks if any(fnmatch(it.name, f"{word}*") for word in words)]
    if arguments.list:
        print("\n".join(check.name for check in checks))
        return 0

    arguments.logs.mkdir(parents=True, exist_ok=True)
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: STOP.set())
    failed = 0
    for runs_alone in True, False:
        with ThreadPoolExecutor(1 if runs_alone else arguments.jobs) as threads:
            chosen = [check for check in checks if check.runs_alone == runs_alone]
            for outcome in as_completed([threads.submit(run, it, arguments) for it in chosen]):
                has_failed, text = outcome.result()
                failed += has_failed
                print(text, flush=True)
    skipped = sum(bool(check.lacks) for check in checks)
    print(f"Of {len(checks)}, {failed} failed and {skipped} were skipped. See {arguments.logs}.")
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(f"check_nccl.py: {error}")
