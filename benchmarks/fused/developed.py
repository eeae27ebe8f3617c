"""The 24 operators that may be used in developing the error budget. All labels are model-labelled."""

from . import developed_attention, developed_layers, developed_norms, developed_quantised, developed_sequences

OPERATORS = [
    *developed_norms.OPERATORS,
    *developed_layers.OPERATORS,
    *developed_attention.OPERATORS,
    *developed_quantised.OPERATORS,
    *developed_sequences.OPERATORS,
]
