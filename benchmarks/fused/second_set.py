"""A second set of 12 operators, only for measuring the diagnosis. All labels are model-labelled.

Once the diagnosis is developed against these faults, its figure needs a new set. `ALSO_TRUE` gives, for an
operator's name and a fault's name, the labels besides its cause that are true accounts of the fault.
"""

from . import second_set_products, second_set_rows

OPERATORS = [*second_set_rows.OPERATORS, *second_set_products.OPERATORS]
ALSO_TRUE = second_set_rows.ALSO_TRUE | second_set_products.ALSO_TRUE
