"""The handler of each ONNX operator, collected from the modules in `families`."""

from tileproof.readers.onnx.families import (
    conversions,
    elementwise,
    indexing,
    moves,
    normalisations,
    products,
    reductions,
    resize,
    shapes,
)

_FAMILIES = (conversions, elementwise, indexing, moves, normalisations, products, reductions, resize, shapes)
HANDLERS = {operator: handler for family in _FAMILIES for operator, handler in family.HANDLERS.items()}
SHAPE_ONLY = frozenset(shapes.HANDLERS)
