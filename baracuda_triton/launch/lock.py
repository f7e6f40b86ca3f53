"""The interpreter patches `triton.language` while it runs, so it shares one lock with the compiler."""

import threading

TRITON_LOCK = threading.RLock()
