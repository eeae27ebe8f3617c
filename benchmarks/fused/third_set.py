"""A third set of 10 operators, only for measuring the diagnosis. All labels are model-labelled.

The kernels were written without sight of the harness. Once the diagnosis is developed against these faults, its
figure needs a new set. `ALSO_TRUE` gives, for an operator's name and a fault's name, the labels besides its cause
that are true accounts of the fault.
"""

from . import third_set_products, third_set_rows

OPERATORS = [*third_set_rows.OPERATORS, *third_set_products.OPERATORS]
ALSO_TRUE = third_set_rows.ALSO_TRUE | third_set_products.ALSO_TRUE
