"""Metrics computed from arrays: masks, probability maps, boxes and per-frame scores."""

import numpy as np
from numpy.typing import NDArray

Float64Array = NDArray[np.float64]
