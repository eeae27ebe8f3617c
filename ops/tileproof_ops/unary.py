import numpy as np

import tileproof as tp
from tileproof import tl

exp = tp.elementwise(
    "exp",
    domain=(-10, 10),
    body=lambda x: tl.exp(x),
    reference=np.exp,
    torch=lambda x: x.exp(),
    # Through exp2, both log2(e) and x * log2(e) are rounded, and exp magnifies each error by |x|.
    budget=tp.budgets.Ulps(3, condition=lambda x: 2 * x),
)
