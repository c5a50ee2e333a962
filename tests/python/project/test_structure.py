"""Rules of the source that import-linter cannot state."""

import ast
from pathlib import Path

import octavo

PACKAGE = Path(octavo.__file__).parent
SOURCES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
# Private attributes of PyTorch's objects, which a path from `torch` does not give away.
PRIVATE_ATTRIBUTES = {
    "_version",
    "_base",
    "_local_tensor",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_schema",
    "_opname",
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_pytorch_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "torch":
            if any(map(is_private, [*node.module.split("."), *(alias.name for alias in node.names)])):
                yield ast.unparse(node)
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            root = ast.unparse(node).split(".")[0]
            if root in ("torch", "nn", "dist", "Tensor") or (node.attr in PRIVATE_ATTRIBUTES and root != "self"):
                yield ast.unparse(node)


def test_one_module_uses_pytorchs_private_names():
    users = {str(path): names for path, tree in SOURCES.items() if (names := list(private_pytorch_names(tree)))}
    assert users.pop("pytorch/_torch.py")
    assert users == {}


def test_no_underscored_name_crosses_a_package():
    crossing = []
    for path, tree in SOURCES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("octavo."):
                home = Path(*node.module.split(".")[1:])
                if home.with_suffix(".py") in SOURCES and home.parent != path.parent:
                    crossing += [f"{path}: {alias.name}" for alias in node.names if is_private(alias.name)]
    assert crossing == []


def test_public_names_are_known_by_their_documented_paths():
    import octavo.pytorch as te

    assert te.Linear.__module__ == te.convert.__module__ == "octavo.pytorch"
    assert te.optimizers.FusedAdam.__module__ == "octavo.pytorch.optimizers"
