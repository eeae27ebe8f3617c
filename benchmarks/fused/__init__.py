"""Fused operators with other people's references, and right and wrong kernels for each.

The kernels were written without sight of the error budget. Their labels, right or wrong, and the causes of the
faults are model-labelled. `developed` may be used in developing the budget; `held_out` is only for measuring it.
"""
