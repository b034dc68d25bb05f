"""A worker's side of the race: it reads a number of steps, takes them, and answers."""

import json
import resource
import sys
import time
from collections.abc import Callable


def serve(step: Callable[[], None], wait: Callable[[], None], loss: Callable[[], float]) -> None:
    for line in sys.stdin:
        start = time.perf_counter()
        for _ in range(int(line)):
            step()
        wait()
        seconds = (time.perf_counter() - start) / int(line)
        memory = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(json.dumps({"seconds": seconds, "loss": loss(), "memory": memory}), flush=True)
