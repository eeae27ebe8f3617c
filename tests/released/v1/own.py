import numpy as np

import tileproof as tp

squared_gap = tp.elementwise(
    "squared_gap", body=lambda a, b: (a - b) * (a - b), reference=lambda a, b: np.square(a - b)
)
