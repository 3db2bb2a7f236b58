"""Times tritonparse's reproducer on a trace, once for each line of input: a trace and a folder."""

import io
import logging
import sys
import time
from contextlib import redirect_stdout

from tritonparse.reproducer.orchestrator import reproduce
from tritonparse.reproducer.types import KernelImportMode


def main() -> None:
    logging.disable()
    print("ready", flush=True)
    for line in sys.stdin:
        trace, folder = line.rstrip("\n").split("\t")
        started = time.perf_counter()
        with redirect_stdout(io.StringIO()):
            reproduce(trace, 1, folder, "example", kernel_import=KernelImportMode.COPY)
        print(time.perf_counter() - started, flush=True)


if __name__ == "__main__":
    main()
