import numpy as np

import tileproof as tp

add = tp.elementwise(
    "add",
    dtypes=tp.NUMBERS,
    body=lambda a, b: a + b,
    reference=np.add,
    torch=lambda a, b: a + b,
    native=True,
    budget=tp.budgets.Exact(),
)
