"""Runs a rank's script, and then exits without the interpreter's shutdown.

A thread of gloo's may still be releasing a tensor during that shutdown, which aborts the process.
"""

import os
import runpy
import sys

del sys.argv[0]
names = runpy.run_path(sys.argv[0], run_name="__main__")  # kept, so that nothing is torn down
sys.stdout.flush()
os._exit(0)
