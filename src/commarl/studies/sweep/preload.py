"""Imported only by the fork server, so that each worker starts with the slow imports already done.

The server runs no kernel and does not initialize CUDA, which makes it safe to fork.
"""

import os
import signal
from importlib import import_module

from commarl.runtime.signals import STOP_SIGNALS

PRELOADED_MODULES = (
    "commarl.studies.sweep.worker",
    "torch._dynamo",
    "matplotlib.figure",
    "matplotlib.backends.backend_agg",
)

# A signal to the process group must not terminate the server, which reports when each worker has saved and exited.
signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # otherwise each run starts one process per core
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that an import that queries the GPUs does not initialize CUDA
for module_name in PRELOADED_MODULES:
    import_module(module_name)
del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
