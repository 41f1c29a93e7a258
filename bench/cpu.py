"""Times the CPU device beside PyTorch and ONNX Runtime, on one thread and on all. docs/cpu.md has the method.

Each library works in a process of its own, which is stopped while another is timed. So each keeps its own way of
waiting for work, and no spinning thread takes a core from the others.
"""

import argparse
import math
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection

from cpu_cases import CASES, LIBRARIES, Call, Case, checked_calls
from rounds import in_rounds

TURN_SECONDS = 0.01
LEAST_CALLS = 3
# glibc then keeps freed memory, as ONNX Runtime's arena does. Otherwise a large call mostly waits for fresh pages.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}


def microseconds(call: Call) -> float:
    """The median of one turn's calls, after one that warms the caches and wakes the threads."""
    call()
    times: list[float] = []
    end = time.perf_counter() + TURN_SECONDS
    while (start := time.perf_counter()) < end or len(times) < LEAST_CALLS:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def serve(library: str, threads: int, pipe: Connection) -> None:
    """Answers a case with the time of a turn, or with infinity if the library cannot run it."""
    prepared: Case | None = None
    calls: list[Call] = []
    while True:
        if (case := pipe.recv()) != prepared:
            calls.clear()
            prepared, calls = case, checked_calls(library, case, threads)
            # Of several ways to write a case, the library gets its fastest.
            calls = sorted(calls, key=lambda call: min(microseconds(call) for _ in range(3)))[:1]
        pipe.send(microseconds(calls[0]) if calls else math.inf)


class Worker:
    def __init__(self, pid: int, pipe: Connection) -> None:
        self.pid, self.pipe = pid, pipe

    def turn(self, case: Case) -> float:
        os.kill(self.pid, signal.SIGCONT)
        self.pipe.send(case)
        result: float = self.pipe.recv()
        os.kill(self.pid, signal.SIGSTOP)
        return result


@contextmanager
def started(library: str, threads: int) -> Iterator[Worker]:
    os.environ.update(KEEP_MEMORY, RAYON_NUM_THREADS=str(threads))
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(library, threads, theirs))
    process.start()
    theirs.close()
    assert process.pid is not None
    try:
        yield Worker(process.pid, ours)
    finally:
        process.kill()


def best_turns(workers: dict[str, Worker], case: Case, rounds: int) -> dict[str, float]:
    """For each library that can run the case. Other work on the machine can only make a turn slower."""
    turns = in_rounds(workers, rounds, lambda library: workers[library].turn(case))
    return {library: min(times) for library, times in turns.items() if math.isfinite(times[0])}


def compare(libraries: list[str], cases: list[Case], threads: int, rounds: int) -> None:
    print(f"\nThreads: {threads}. Times in µs.\n")
    print(f"| Case | {' | '.join(libraries)} | Speed-up |\n|---|{'--:|' * (len(libraries) + 1)}")
    speed_ups = []
    with ExitStack() as stack:
        workers = {library: stack.enter_context(started(library, threads)) for library in libraries}
        for case in cases:
            times = best_turns(workers, case, rounds)
            cells = [
                f"{times[library]:,.{int(times[library] < 100)}f}" if library in times else "" for library in libraries
            ]
            ours = times.pop("mvn")
            speed_ups.append(min(times.values()) / ours)
            print(f"| {case} | {' | '.join(cells)} | {speed_ups[-1]:.2f} |", flush=True)
    print(f"\nGeometric mean {statistics.geometric_mean(speed_ups):.2f}, least {min(speed_ups):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, os.cpu_count()], help="default: one, then all")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", default="", help="the cases whose names have this text")
    parser.add_argument("--compile", action="store_true", help="time torch.compile too, which takes minutes")
    options = parser.parse_args()
    if not (cases := [case for case in CASES if options.only in str(case)]):
        parser.error(f"no case has {options.only!r} in its name")
    libraries = [library for library in LIBRARIES if options.compile or library != "torch.compile"]
    for threads in options.threads:
        compare(libraries, cases, threads, options.rounds)


if __name__ == "__main__":
    main()
