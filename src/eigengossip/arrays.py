"""Names for the array types that signatures use."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Indices: TypeAlias = NDArray[np.integer[Any]]
#: A ``scipy.sparse.csr_array``. SciPy ships no annotations.
Sparse: TypeAlias = Any
