"""`tileproof ops`."""

from argparse import Namespace

from tileproof.report.terminal import print_table
from tileproof.run.selection import origins_of
from tileproof.run.settings import Drawing, load_settings
from tileproof.spec.loading import catalogue
from tileproof.spec.spec import Spec


def ops(arguments: Namespace) -> int:
    targets = arguments.targets or [*catalogue(), *load_settings({}).targets]
    specs = {origin.spec() for target in targets for origin in origins_of(target, Drawing()) if origin.operator}
    rows = ((_signature(spec), " ".join(map(str, spec.dtypes))) for spec in sorted(specs, key=lambda spec: spec.name))
    print_table(("operator", "types"), rows, left=2)
    return 0


def _signature(spec: Spec) -> str:
    attributes = [f"{name}={'...' if a.required else repr(a.default)}" for name, a in spec.attributes.items()]
    return f"{spec.name}({', '.join([operand.name for operand in spec.operands] + attributes)})"
