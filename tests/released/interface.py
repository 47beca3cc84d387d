"""Describes the public interface as JSON. At a release: python -m tests.released.interface >interface_N.json"""

import inspect
import json

import click

import cutlass_gen as cg
from cutlass_gen.cli import main


def parameters(function):
    def default(parameter):
        return None if parameter.default is parameter.empty else repr(parameter.default)

    return [[p.name, p.kind.name, default(p)] for p in inspect.signature(function).parameters.values()]


def callables():
    import cutlass_gen.torch

    for prefix, module in (("cg", cg), ("G", cg.graph), ("cg.torch", cutlass_gen.torch)):
        for name in module.__all__:
            if callable(found := getattr(module, name)) and name not in ("Error", "Value"):
                yield f"{prefix}.{name}", found.__init__ if inspect.isclass(found) else found
    for owner in (cg.graph.Graph, cg.graph.Value):
        for name, method in inspect.getmembers(owner, inspect.isfunction):
            if not name.startswith("_"):
                yield f"G.{owner.__name__}.{name}", method
    yield "cg.torch.Linear.from_linear", cutlass_gen.torch.Linear.from_linear


def commands(command=main, path="cutlass-gen"):
    options = (option for option in command.params if isinstance(option, click.Option))
    yield path, {flag: "flag" if option.is_flag else "value" for option in options for flag in option.opts}
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def describe():
    return {"python": {name: parameters(found) for name, found in callables()}, "commands": dict(commands())}


if __name__ == "__main__":
    sections = (
        f'"{title}": {{\n' + ",\n".join(f' "{name}": {json.dumps(own)}' for name, own in section.items()) + "\n}"
        for title, section in describe().items()
    )
    print("{" + ",\n".join(sections) + "}")
