"""Runs one job. The pool starts it as `python -m benchmarks.worker DESCRIPTOR`."""

from __future__ import annotations

import sys
import traceback
from multiprocessing.connection import Connection

from benchmarks.device_lock import DeviceLock


def main() -> None:
    connection = Connection(int(sys.argv[1]))

    def ask(request: str) -> None:
        connection.send(request)
        connection.recv()

    try:
        function, arguments, shared = connection.recv()
        result = function(*arguments, DeviceLock(ask if shared else None))
    except Exception as error:
        traceback.print_exc()
        first_line = (str(error).strip() or "no message").splitlines()[0]
        result = {"error": f"{type(error).__name__}: {first_line[:300]}"}
    sys.stdout.flush()
    connection.send(result)


if __name__ == "__main__":
    main()
