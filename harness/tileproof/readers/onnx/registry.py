"""The handler of each ONNX operator. A family is a module with a table of them."""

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
