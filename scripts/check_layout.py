"""Holds the host's crates to the rules of CONTRIBUTING.md: sizes, no import cycles, a true map."""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MAX_LINES = 5500
UNLIMITED = {"graph", "cpu", "cuda"}
USE = re.compile(r"^(?:pub(?:\(\w+\))? )?use ([^;]+);", re.MULTILINE)

Module = tuple[str, ...]


def module_of(file: Path, source: Path) -> Module:
    parts = file.relative_to(source).with_suffix("").parts
    return tuple(part for part in parts if part not in ("lib", "mod"))


def imports(module: Module, text: str) -> Iterator[Module]:
    """The paths within the crate that a file imports, from the crate's root."""
    for statement in USE.findall(text):
        prefix, _, names = statement.partition("{")
        for name in names.rstrip("}").split(",") if names else [""]:
            words = (prefix + name.strip()).split(" as ")[0].split("::")
            ups = words.count("super")
            base = () if words[0] == "crate" else module[: len(module) - ups]
            yield base + tuple(word for word in words if word not in ("crate", "self", "super", ""))


def cycles(source: Path) -> Iterator[str]:
    """Among the children of each module. A re-exported name counts for its own module."""
    texts = {module_of(file, source): file.read_text() for file in source.rglob("*.rs")}
    used = {module: list(imports(module, text)) for module, text in texts.items()}
    for parent in texts:
        depth = len(parent)
        children = {module[depth] for module in texts if module[:-1] == parent and module}
        below = (path for path in used[parent] if path[:depth] == parent and len(path) > depth)
        owners = {path[-1]: path[depth] for path in below if path[depth] in children}
        owners.update((child, child) for child in children)
        graph: dict[str, set[str]] = {child: set() for child in children}
        for module, paths in used.items():
            if module[:depth] == parent and len(module) > depth and "tests" not in module:
                names = (path[depth] for path in paths if path[:depth] == parent and path[depth:])
                graph[module[depth]] |= {owners[name] for name in names if name in owners}
                graph[module[depth]].discard(module[depth])
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            place = source.joinpath(*parent).relative_to(ROOT)
            yield f"{place}: these modules import each other: {' <- '.join(error.args[1])}"


def problems() -> Iterator[str]:
    crates = sorted(manifest.parent for manifest in ROOT.glob("host/*/Cargo.toml"))
    for crate in crates:
        lines = sum(file.read_text().count("\n") for file in crate.glob("src/**/*.rs"))
        if lines > MAX_LINES and crate.name not in UNLIMITED:
            yield f"host/{crate.name}: {lines} lines, of at most {MAX_LINES}"
        yield from cycles(crate / "src")
    page = (ROOT / "docs/architecture.md").read_text()
    mapped = set(re.findall(r"^\| `host/([\w-]+)`", page, re.MULTILINE))
    for name in sorted(mapped ^ {crate.name for crate in crates}):
        yield f"docs/architecture.md and the folders disagree about host/{name}"


if __name__ == "__main__":
    sys.exit("\n".join(problems()) or None)
