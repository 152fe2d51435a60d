"""Type aliases for NumPy arrays."""

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float32]
BoolArray = NDArray[np.bool_]
IntArray = NDArray[np.int64]
SeedArray = NDArray[np.uint64]
