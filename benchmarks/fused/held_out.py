"""The 12 operators that are only for measuring the error budget. All labels are model-labelled.

Whoever develops the budget should not read the modules that this one imports.
"""

from . import held_out_products, held_out_rows

OPERATORS = [*held_out_rows.OPERATORS, *held_out_products.OPERATORS]
