"""Notes when Polytape was first imported. A source file that is newer may not be the one loaded."""

import time

IMPORTED_AT_NS = time.time_ns()
