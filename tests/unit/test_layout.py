"""The rules of the package's structure. Its layers are checked by import-linter."""

import ast
import graphlib
import subprocess
import sys
from collections import Counter, defaultdict

import grimp

from tests.support.harness import ROOT

MODULES = sorted((ROOT / "memtrace").rglob("*.py"))


def test_no_folder_has_more_than_20_modules():
    counts = Counter(path.parent for path in MODULES if not path.name.startswith("__"))
    assert {folder: count for folder, count in counts.items() if count > 20} == {}


def test_no_two_classes_share_a_name():
    paths = defaultdict(list)
    for path in MODULES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                paths[node.name].append(str(path.relative_to(ROOT)))
    assert {name: found for name, found in paths.items() if len(found) > 1} == {}


def test_every_module_has_a_docstring():
    assert [path for path in MODULES if not ast.get_docstring(ast.parse(path.read_text()))] == []


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions count too, and so do those made only for type checking."""
    graph = grimp.build_graph("memtrace", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # A cycle raises CycleError.
    assert len(order) == len(MODULES)


def test_reading_a_file_loads_nothing_of_bpf_or_perf_events():
    script = "import sys, memtrace.replay, memtrace.unwind.recorded; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    live_only = ("bcc", "memtrace.kernel.bpf", "memtrace.kernel.perf", "memtrace.capture")
    assert "memtrace.replay" in loaded
    assert [name for name in loaded if name.startswith(live_only)] == []
