"""Places domains on a ring, and each domain's nodes on a grid in its box.

Moments that follow each other share a scene, in which a node never changes its cell. NetworkX's
force layout says which way each node leans, and the grid keeps the labels apart.
"""

import math
from itertools import combinations, count, product

import networkx as nx
from numpy.random import RandomState  # or NetworkX would load NumPy while the app is at work

from unknot.dashboard.graph import MAX_DOMAINS
from unknot.dashboard.view import Box, Graph, Plan

Point = tuple[float, float]
Cell = tuple[int, int]

_CELL_WIDTH, _CELL_HEIGHT = 150, 78
_LABEL_HEIGHT = 22
_GAP_ACROSS, _GAP_DOWN = 90, 84
_MAX_COLUMNS = 5
_LEAST_ROOM = 16
"""A scene takes this many nodes, or half as many again as its fullest moment."""


class Scene:
    def __init__(self, number: int, before: "Scene | None" = None) -> None:
        self.number = number
        self._web: nx.Graph[str] = nx.Graph()
        self._members: dict[str, list[str]] = {}
        self._recovering: set[str] = set()
        self._fullest = 0
        self._ring: list[str] = []
        self._cells: dict[str, Cell] = {}
        self._former_cells = before._cells if before else {}
        self._former_ring = before._ring if before else []
        self._plan: Plan | None = None

    def suits(self, graph: Graph) -> bool:
        nodes = len({*self._web, *(node.id for node in graph.nodes)})
        room = max(_LEAST_ROOM, 1.5 * self._fullest, 1.5 * len(graph.nodes))
        if len({*self._members, *graph.domains}) > MAX_DOMAINS + 1:
            return False
        is_mostly_gaps = nodes > max(_LEAST_ROOM, 4 * len(graph.nodes))
        return nodes <= room and not is_mostly_gaps

    def add(self, graph: Graph) -> None:
        known = len(self._web), len(self._members)
        self._fullest = max(self._fullest, len(graph.nodes))
        for domain in graph.domains:
            self._members.setdefault(domain, [])
        for node in graph.nodes:
            if node.id not in self._web:
                self._web.add_node(node.id, domain=node.domain)
                if node.kind == "recovery":
                    self._recovering.add(node.domain)
                else:
                    self._members[node.domain].append(node.id)
        for link in graph.links:
            self._web.add_edge(link.source, link.target, weight=1 if link.role == "plain" else 2)
        if known != (len(self._web), len(self._members)):
            self._plan = None

    def plan(self) -> Plan:
        if self._plan is None:
            self._extend_ring()
            bearings = _bearings(self._ring)
            leanings = self._leanings(bearings)
            for domain in self._ring:
                self._seat(self._members[domain], leanings)
            self._plan = self._measure(bearings)
        return self._plan

    def _extend_ring(self) -> None:
        """Domains that wait for each other become neighbours."""
        between: nx.Graph[str] = nx.Graph()
        between.add_nodes_from(sorted(self._members))
        home = nx.get_node_attributes(self._web, "domain")
        between.add_edges_from(sorted((home[one], home[other]) for one, other in self._web.edges))
        order = [*self._ring, *self._former_ring, *nx.dfs_preorder_nodes(between)]
        self._ring = [domain for domain in dict.fromkeys(order) if domain in self._members]

    def _leanings(self, bearings: dict[str, Point]) -> dict[str, Point]:
        """Each node is tied to its domain's place on the ring, and pulled by its waits."""
        if not self._web:
            return {}
        springs = self._web.copy()
        anchors = {f"{domain} anchor": point for domain, point in bearings.items()}
        springs.add_nodes_from(anchors)
        for domain, members in self._members.items():
            springs.add_edges_from(((name, f"{domain} anchor") for name in members), weight=4)
        start = {}
        for turn, name in enumerate(self._web):  # nodes that begin on one spot would never part
            x, y = bearings[self._web.nodes[name]["domain"]]
            start[name] = x + 1e-3 * math.cos(turn), y + 1e-3 * math.sin(turn)
        places = nx.spring_layout(springs, pos=start | anchors, fixed=anchors, seed=RandomState(0))
        return {name: (float(x), float(y)) for name, (x, y) in places.items()}

    def _seat(self, members: list[str], leanings: dict[str, Point]) -> None:
        columns = min(_MAX_COLUMNS, math.ceil(math.sqrt(len(members)))) or 1
        rows = math.ceil(len(members) / columns)
        free = set(product(range(columns), range(rows))) - {self._cells.get(m) for m in members}
        xs = _spread({name: leanings[name][0] for name in members}, columns)
        ys = _spread({name: leanings[name][1] for name in members}, rows)

        def cost(name: str, cell: Cell) -> tuple[bool, float, str, Cell]:
            moved = self._former_cells.get(name) != cell
            return moved, math.dist((xs[name], ys[name]), cell), name, cell

        for *_, name, cell in sorted(cost(name, cell) for name in members for cell in free):
            if name not in self._cells and cell in free:
                self._cells[name] = cell
                free.remove(cell)

    def _measure(self, bearings: dict[str, Point]) -> Plan:
        grids = {domain: self._grid(domain) for domain in self._ring}
        sizes = {
            domain: (
                columns * _CELL_WIDTH,
                max(1, rows + (domain in self._recovering)) * _CELL_HEIGHT + _LABEL_HEIGHT,
            )
            for domain, (columns, rows) in grids.items()
        }
        boxes, places = {}, {}
        for domain, (x, y) in _centres(bearings, sizes).items():
            (width, height), (_, rows) = sizes[domain], grids[domain]
            # Recoveries face the middle of the ring, and the domain's name faces out.
            low = bearings[domain][1] > 0.1
            box = boxes[domain] = Box(
                round(x - width / 2), round(y - height / 2), width, height, low
            )
            top = box.y + _CELL_HEIGHT // 2 + (0 if low else _LABEL_HEIGHT)
            if domain in self._recovering:
                places[f"{domain} recovery"] = round(x), top + (0 if low else rows * _CELL_HEIGHT)
                top += _CELL_HEIGHT if low else 0
            for name in self._members[domain]:
                column, row = self._cells[name]
                places[name] = box.x + round((column + 0.5) * _CELL_WIDTH), top + row * _CELL_HEIGHT
        return Plan(boxes, places)

    def _grid(self, domain: str) -> Cell:
        cells = [self._cells[name] for name in self._members[domain]]
        columns, rows = zip((0, -1), *cells, strict=True)
        return max(columns) + 1, max(rows) + 1


def _bearings(ring: list[str]) -> dict[str, Point]:
    """Clockwise. An odd ring has one domain on top, and an even one begins left of the top."""
    turn = -math.pi / 2 - (0 if len(ring) % 2 else math.pi / max(1, len(ring)))
    cos, sin = math.cos(turn), math.sin(turn)
    circle: nx.Graph[str] = nx.empty_graph(ring)
    return {
        domain: (float(x * cos - y * sin), float(x * sin + y * cos))
        for domain, (x, y) in nx.circular_layout(circle).items()
    }


def _spread(values: dict[str, float], cells: int) -> dict[str, float]:
    """By rank, so that one far node does not press the others into a corner."""
    step = (cells - 1) / max(1, len(values) - 1)
    return {name: rank * step for rank, name in enumerate(sorted(values, key=values.__getitem__))}


def _centres(bearings: dict[str, Point], sizes: dict[str, Cell]) -> dict[str, Point]:
    """On the smallest ellipse, of a few shapes, that keeps the boxes apart."""

    def stretched(across: float, down: float) -> dict[str, Point]:
        return {domain: (across * x, down * y) for domain, (x, y) in bearings.items()}

    def least_scale(flatness: float) -> float:
        unit = stretched(1, flatness)
        return max(
            (
                min(
                    ((sizes[one][axis] + sizes[other][axis]) / 2 + gap)
                    / max(1e-6, abs(unit[one][axis] - unit[other][axis]))
                    for axis, gap in enumerate((_GAP_ACROSS, _GAP_DOWN))
                )
                for one, other in combinations(bearings, 2)
            ),
            default=0.0,
        )

    def extent(centres: dict[str, Point]) -> float:
        width, height = (
            max((at[axis] + sizes[name][axis] / 2 for name, at in centres.items()), default=0)
            - min((at[axis] - sizes[name][axis] / 2 for name, at in centres.items()), default=0)
            for axis in (0, 1)
        )
        return width + height

    shapes = [(least_scale(tenths / 10), tenths / 10) for tenths in range(3, 21)]
    return min((stretched(scale, scale * flatness) for scale, flatness in shapes), key=extent)


class Stage:
    """Gives each moment its scene, once."""

    def __init__(self) -> None:
        self._numbers = count()
        self._current = Scene(next(self._numbers))
        self._scenes: dict[int, Scene] = {}

    def arrange(self, graphs: dict[int, Graph]) -> dict[int, Scene]:
        """Takes and returns by moment, in order of time. Other moments are forgotten."""
        self._scenes = {
            moment: self._scenes.get(moment) or self._admit(graph)
            for moment, graph in graphs.items()
        }
        return self._scenes

    def _admit(self, graph: Graph) -> Scene:
        if not self._current.suits(graph):
            self._current.plan()
            self._current = Scene(next(self._numbers), self._current)
        self._current.add(graph)
        return self._current
