"""Check a GPU, and time distrec on it beside plain torch loops. It needs no data, and takes a few minutes.

The datasets take 17 GB in the temporary directory. With --small it needs no GPU, and only tests this script.
"""

import argparse
import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from gpu_cases import Benchmark
from peers.plain_loops import PLAIN_LOOPS

from distrec.distributed.gpu import validate_gpu

# By name: the method of Benchmark, and the datasets that it reads.
CASES = {
    "dlrm": (partial(Benchmark.compare_with_plain_loop, workload="dlrm"), ["dlrm"]),
    "exchange": (Benchmark.measure_forced_exchange, ["dlrm"]),
    "large": (Benchmark.measure_large_dataset, ["dlrm_large"]),
    "neumf": (partial(Benchmark.compare_with_plain_loop, workload="neumf"), ["neumf"]),
    "fbgemm": (Benchmark.measure_fbgemm_shape, []),
    "mlperf": (Benchmark.measure_mlperf, ["mlperf"]),
    "sasrec": (partial(Benchmark.compare_with_plain_loop, workload="sasrec"), ["sasrec"]),
    "determinism": (Benchmark.check_determinism, ["dlrm", "neumf", "sasrec"]),
    "batch_size": (Benchmark.compare_batch_sizes, ["dlrm_large"]),
}
NCCL_TESTS = Path(__file__).resolve().parents[1] / "tests/gpu/test_nccl.py"


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=["nccl", *CASES], help="all by default")
    parser.add_argument("--small", action="store_true", help="use a thousandth of each size")
    parser.add_argument("--profile", action="store_true", help="print the slowest kernels of each timing")
    return parser.parse_args()


def set_up(benchmark, cases):
    """Do all that is not timed, concurrently. Return False if the NCCL tests ran and failed."""
    dataset_names = {name for case in cases if case in CASES for name in CASES[case][1]}
    is_gpu = benchmark.device.type == "cuda"
    context = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(len(os.sched_getaffinity(0)), context) as processes,
        ThreadPoolExecutor(8) as threads,
    ):

        def prepare(name):
            benchmark.write_dataset(name, processes if is_gpu else threads)
            if is_gpu and name in PLAIN_LOOPS and name in cases:
                compiler = context.Process(target=benchmark.compile_plain_loop, args=(name,))
                compiler.start()
                compiler.join()

        tests = None
        if is_gpu and "nccl" in cases:
            tests = threads.submit(subprocess.call, [sys.executable, "-m", "pytest", "-q", NCCL_TESTS])
        list(threads.map(prepare, sorted(dataset_names)))
        return tests is None or tests.result() == 0


def main():
    options, start_time = parse_options(), time.perf_counter()
    cases = options.cases or ["nccl", *CASES]
    device = torch.device("cpu") if options.small and not torch.cuda.is_available() else validate_gpu()
    print(
        torch.cuda.get_device_name(device) if device.type == "cuda" else "No GPU, so the times mean nothing"
    )
    with tempfile.TemporaryDirectory(prefix="distrec-") as directory:
        benchmark = Benchmark(Path(directory), device, 1000 if options.small else 1, options.profile)
        failures = [] if set_up(benchmark, cases) else ["nccl"]
        print(f"Set up in {time.perf_counter() - start_time:.0f} s", flush=True)
        for name in filter(cases.__contains__, CASES):
            try:
                for line in CASES[name][0](benchmark):
                    print(line, flush=True)
            except Exception:
                traceback.print_exc()
                failures.append(name)
            gc.collect()
            torch.cuda.empty_cache()
    print(f"Finished in {time.perf_counter() - start_time:.0f} s")
    return f"Failed: {', '.join(failures)}" if failures else 0


if __name__ == "__main__":
    sys.exit(main())
