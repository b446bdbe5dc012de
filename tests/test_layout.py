"""The package has the layers that docs/design.md shows, and imports point down them."""

import ast
import re
from graphlib import TopologicalSorter

from tests.support import ROOT, python

PACKAGE = ROOT / "mmweights"
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in PACKAGE.rglob("*.py")
    if path.parent != PACKAGE or not path.name.startswith("__")
}


def imports(module):
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def modules_used_by(module):
    names = (name if name in TREES else name.rpartition(".")[0] for name in imports(module))
    return {name for name in names if name in TREES}


def layer_of(module):
    return module.split(".")[1]


def test_imports_point_down_the_table_in_the_manual():
    table = (
        (ROOT / "docs" / "design.md").read_text().partition("## Layers")[2].partition("\n## ")[0]
    )
    rows = [re.findall(r"`(\w+)", row) for row in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)]
    depth = {layer: n for n, row in enumerate(rows) for layer in row}
    assert set(depth) == set(map(layer_of, TREES))
    assert [
        (module, used)
        for module in TREES
        for used in modules_used_by(module)
        if depth[layer_of(used)] < depth[layer_of(module)]
    ] == []


def test_no_modules_import_each_other():
    order = TopologicalSorter({module: modules_used_by(module) for module in TREES}).static_order()
    assert set(order) == set(TREES)


def test_only_ranks_imports_torch_distributed():
    using = {m for m in TREES if any(name.startswith("torch.distributed") for name in imports(m))}
    assert set(map(layer_of, using)) == {"ranks"}


def test_the_store_and_the_command_line_start_without_torch():
    light = [
        module
        for module in TREES
        if layer_of(module) in ("format", "store", "mirror", "run", "cli")
    ]
    python("-c", f"import sys, {', '.join(light)}; assert 'torch' not in sys.modules")


def layers_used_by(layer):
    modules = [module for module in TREES if layer_of(module) == layer]
    return {layer_of(used) for module in modules for used in modules_used_by(module)}


def test_ranks_know_of_no_disk():
    assert layers_used_by("ranks").isdisjoint({"store", "mirror", "run"})


def test_the_commands_and_plugins_reach_disks_and_mirrors_through_run():
    # These have records, and the reader.
    allowed = {
        f"mmweights.store.{n}" for n in ("checkpoint", "request", "reader", "url", "windows")
    }
    upper = [m for m in TREES if layer_of(m) in ("cli", "lightning", "transformers", "fit", "loop")]
    assert [
        (module, used)
        for module in upper
        for used in modules_used_by(module) - allowed
        if layer_of(used) in ("store", "mirror")
    ] == []


def nodes_of_the_package():
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            yield module, node


def test_an_assignment_expression_is_always_a_whole_condition():
    conditions = set()
    for _, node in nodes_of_the_package():
        if isinstance(node, ast.If | ast.While):
            conditions.add(node.test)
        elif isinstance(node, ast.comprehension):
            conditions.update(node.ifs)
    assert [
        (module, node.lineno)
        for module, node in nodes_of_the_package()
        if isinstance(node, ast.NamedExpr) and node not in conditions
    ] == []
