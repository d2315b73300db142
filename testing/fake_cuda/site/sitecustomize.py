"""Python runs this at start-up, so that the gate's ranks get the stand-in too."""

import os
import traceback

try:
    from testing.fake_cuda.patches import install

    install()
except Exception:  # Python would report it and go on, on the CPU.
    traceback.print_exc()
    os._exit(1)
