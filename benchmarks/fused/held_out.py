"""The 12 operators that were kept unread until their first result. All labels are model-labelled."""

from . import held_out_products, held_out_rows

OPERATORS = [*held_out_rows.OPERATORS, *held_out_products.OPERATORS]
