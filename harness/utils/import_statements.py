"""Lists the modules that a Python source text may import, without executing it."""

import ast
import re
import warnings
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

DYNAMIC_IMPORT_FUNCTIONS = frozenset({"import_module", "__import__"})
MODULE_NAME_PATTERN = re.compile(r"[^\W\d]\w*(?:\.\w+)*(?=[.:]|$)")


class SourceImports(NamedTuple):
    """The dotted names in a source text. The last parts of a name need not be modules.

    Attributes:
        imported_names: The targets of import statements at any depth. A relative one starts with
            dots, and that of `from a import *` is `a.*`.
        accessed_names: The uses of names that `import a` binds, such as `a.b.c`. A use without an
            attribute, as in `getattr(a, name)`, is `a.*`.
        dynamic_names: None unless the text refers to one of `DYNAMIC_IMPORT_FUNCTIONS`. Otherwise,
            the strings in it that may be module names.
    """

    imported_names: frozenset[str]
    accessed_names: frozenset[str]
    dynamic_names: frozenset[str] | None


@lru_cache(maxsize=4096)
def parse_imports(source: str) -> SourceImports:
    """Return the imports of `source`. A text that is not valid Python has none."""
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError, ValueError:
        nodes = []
    imported_names = set()
    modules_by_alias = {}
    identifiers = set()
    for node in nodes:
        match node:
            case ast.Import(names=aliases):
                for alias in aliases:
                    imported_names.add(alias.name)
                    bound_module = alias.name if alias.asname else alias.name.partition(".")[0]
                    modules_by_alias[alias.asname or bound_module] = bound_module
            case ast.ImportFrom(module=module, names=aliases, level=level):
                prefix = "." * level + (f"{module}." if module else "")
                imported_names |= {prefix + alias.name for alias in aliases}
            case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name):
                identifiers.add(name)
    is_dynamic = bool(identifiers & DYNAMIC_IMPORT_FUNCTIONS)
    return SourceImports(
        frozenset(imported_names),
        frozenset(_iterate_accessed_names(nodes, modules_by_alias)),
        frozenset(_iterate_string_names(nodes)) if is_dynamic else None,
    )


def _iterate_accessed_names(
    nodes: list[ast.AST], modules_by_alias: dict[str, str]
) -> Iterator[str]:
    parents: dict[ast.AST, ast.Attribute] = {
        node.value: node for node in nodes if isinstance(node, ast.Attribute)
    }
    for node in nodes:
        if isinstance(node, ast.Name) and node.id in modules_by_alias:
            attributes = []
            parent = parents.get(node)
            while parent:
                attributes.append(parent.attr)
                parent = parents.get(parent)
            yield ".".join([modules_by_alias[node.id], *(attributes or ["*"])])


def _iterate_string_names(nodes: list[ast.AST]) -> Iterator[str]:
    for node in nodes:
        text = node.value if isinstance(node, ast.Constant) else None
        if isinstance(text, str) and (match := MODULE_NAME_PATTERN.match(text)):
            yield match[0]
