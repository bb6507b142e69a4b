"""A worker's main program, and the timing that all of them share."""

import importlib
import json
import resource
import signal
import sys
import time

LIBRARIES = (
    "jax",
    "flax",
    "torch",
    "timm",
    "tensorflow",
    "keras",
    "numba",
    "numpy",
    "sklearn",
    "PIL",
)
# Shapes of the ConvLSTM case: batch, side, channels in, channels out, kernel.
CONVLSTM = (16, 14, 64, 64, 3)
MIN_RUNS, MAX_RUNS = 2, 500


def timed(call, items=None, budget=3.0):
    """One first call, then at least two more, and as many as fit the budget in seconds."""
    seconds = []
    while len(seconds) <= MIN_RUNS or (sum(seconds[1:]) < budget and len(seconds) <= MAX_RUNS):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return {"first": seconds[0], "seconds": seconds[1:]} | ({"items": items} if items else {})


def once(call):
    start = time.perf_counter()
    notes = call()
    return {"seconds": [time.perf_counter() - start], "notes": notes or {}}


def main(worker, cases, seconds_left):
    signal.alarm(int(seconds_left))
    module, function = worker.split(".")
    run = getattr(importlib.import_module(f"benchmarks.workers.{module}"), function)
    for case in json.loads(cases):
        result = {"case": case["case"], **run(case)}
        peak = max(
            resource.getrusage(who).ru_maxrss
            for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
        )
        result.setdefault("peak_mb", peak / (1 << 20 if sys.platform == "darwin" else 1 << 10))
        result["versions"] = {
            name: sys.modules[name].__version__ for name in LIBRARIES if name in sys.modules
        }
        print("RESULT", json.dumps(result), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
