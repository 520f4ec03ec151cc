"""What the source imports, against what pyproject.toml declares. `make test-install` tries the wheel itself."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OURS = {"asyncspec", "gateway", "loadtest"}
EXTRAS = {
    "loadtest": "loadtest",
    "gateway/replicas": "ray",
    "asyncspec/runners/torch/flashinfer": "cuda",
    "asyncspec/runners/torch/recurrent/fla_internals.py": "cuda",
    "asyncspec/runners/torch/sampler/kernels": "cuda",
}
PRIVATE_IMPORTS = {"referencing._core.Resolver"}  # only for annotations; the library returns it but does not export it


@pytest.fixture(scope="module")
def imports():
    """(file, dotted name) for every import in our packages, the lazy ones too."""
    found = []
    for file in (file for package in OURS for file in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                found += [(file.relative_to(ROOT), prefix + alias.name) for alias in node.names]
    return found


def third_party(imports):
    return [(file, name) for file, name in imports if name.partition(".")[0] not in OURS | sys.stdlib_module_names]


def declared_for(file):
    extras = [PROJECT["optional-dependencies"][extra] for path, extra in EXTRAS.items() if file.is_relative_to(path)]
    return {canonicalize_name(Requirement(line).name) for lines in [PROJECT["dependencies"], *extras] for line in lines}


def test_every_imported_library_is_declared(imports, monkeypatch):
    monkeypatch.syspath_prepend(Path(sys.prefix, "fla"))  # where `make test` puts fla-core
    providers = packages_distributions()
    undeclared = [
        (file, name)
        for file, name in third_party(imports)
        if declared_for(file).isdisjoint(map(canonicalize_name, providers.get(name.partition(".")[0], ())))
    ]
    assert not undeclared


def test_the_product_imports_no_test_tools(imports):
    assert not [(file, name) for file, name in imports if name.startswith(("unittest", "torch.testing", "tests."))]


def test_only_the_module_for_a_librarys_internals_imports_its_private_names(imports):
    private = [(file, name) for file, name in third_party(imports) if "._" in name and name not in PRIVATE_IMPORTS]
    assert not [(file, name) for file, name in private if file.stem != f"{name.partition('.')[0]}_internals"]
