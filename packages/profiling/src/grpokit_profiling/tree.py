"""Totals for each position in the nesting, and the table that shows them."""

from collections.abc import Iterator


class Node:
    """Every finished span that has one name and one chain of parents."""

    __slots__ = ("calls", "children", "depth", "host_seconds", "name", "parent", "peak_bytes", "repeats", "seconds")

    def __init__(self, name: str, parent: "Node | None") -> None:
        self.name = name
        self.parent = parent
        self.children: dict[str, Node] = {}
        self.depth: int = 0 if parent is None else parent.depth + 1
        # Recursion, or an override that calls `super()`: the outer span already covers this one's time.
        self.repeats: bool = parent is not None and any(node.name == name for node in parent.lineage())
        self.calls = 0
        self.seconds = 0.0
        self.host_seconds = 0.0
        self.peak_bytes: int | None = None

    def lineage(self) -> Iterator["Node"]:
        """This node and those around it, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent

    def descendants(self) -> Iterator["Node"]:
        """Depth first, in the order of first use."""
        stack = list(reversed(self.children.values()))
        while stack:
            node = stack.pop()
            yield node
            stack.extend(reversed(node.children.values()))


def format_table(root: Node) -> str:
    nodes = list(root.descendants())
    # A span that is still open has no time of its own yet, so its children stand in for it.
    whole = sum(node.seconds for node in nodes if sum(1 for outer in node.lineage() if outer.calls) == 1)
    columns = {
        "span": ["  " * (node.depth - 1) + node.name for node in nodes],
        "calls": [str(node.calls) for node in nodes],
        "total": [_duration(node.seconds) if node.calls else "" for node in nodes],
        "mean": [_duration(node.seconds / node.calls) if node.calls else "" for node in nodes],
        "share": [f"{node.seconds / whole:.1%}" if node.calls and whole else "" for node in nodes],
    }
    if any(node.host_seconds != node.seconds for node in nodes):
        columns["host"] = [_duration(node.host_seconds) if node.calls else "" for node in nodes]
    if any(node.peak_bytes is not None for node in nodes):
        columns["peak"] = ["" if node.peak_bytes is None else f"{node.peak_bytes / 2**20:,.0f} MiB" for node in nodes]

    padded = []
    for title, cells in columns.items():
        width = max(map(len, [title, *cells]))
        padded.append([cell.ljust(width) if title == "span" else cell.rjust(width) for cell in (title, *cells)])
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"
