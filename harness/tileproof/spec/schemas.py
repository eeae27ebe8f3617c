"""The parameters of an operator that is registered with torch, as torch_npu's and Ascend C's are."""

import inspect
import keyword
import re
from collections.abc import Callable
from inspect import Parameter
from typing import Any

_ANNOTATIONS = {"int": int, "float": float, "number": float, "List[int]": list}


def schema_of(kernel: Callable[..., Any]) -> Any:
    """Returns the schema of an operator that is registered with torch, or None for any other function.

    Of several overloads, it takes the default one, or else the first that starts with a tensor.
    """
    operator: Any = inspect.unwrap(kernel) if inspect.isfunction(kernel) else kernel
    if not type(operator).__module__.startswith("torch."):
        return None
    if type(operator).__name__ != "OpOverloadPacket":
        return getattr(getattr(operator, "_opoverload", operator), "_schema", None)
    names = sorted(operator.overloads(), key=lambda name: name != "default")
    schemas = [getattr(operator, name)._schema for name in names]
    return next((each for each in schemas if any(str(a.type) == "Tensor" for a in each.arguments[:1])), schemas[0])


def schema_parameters(schema: Any) -> list[Parameter]:
    return [
        Parameter(
            f"{argument.name}_" if keyword.iskeyword(argument.name) else argument.name,
            Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
            default=argument.default_value if argument.has_default_value() else Parameter.empty,
            annotation=_ANNOTATIONS.get(re.sub(r"^Optional\[(.*)]$", r"\1", str(argument.type)), Parameter.empty),
        )
        for argument in schema.arguments
    ]
