"""Places domains on a ring, and each domain's nodes on a grid in its box.

Moments that follow each other share a scene. In a scene a box only grows, a node that stays never
changes its cell, and a newcomer takes a cell that is free, on the side of those that it waits with.
"""

import math
from collections.abc import Container
from itertools import combinations, permutations, product

import networkx as nx

from unknot.dashboard.graph import MAX_DOMAINS
from unknot.dashboard.view import Box, Graph, Plan

Point = tuple[float, float]
Cell = tuple[int, int]
Seats = dict[str, Cell]
"""By node. Those that have been absent for longest come first."""

_CELL_WIDTH, _CELL_HEIGHT = 160, 78
_LABEL_HEIGHT = 22
_GAP_ACROSS, _GAP_DOWN = 56, 76
_WIDEST = 1400
"""A wider picture would not fit a laptop's screen with its names still readable."""
_LEAST_CELLS = 16
_PATIENCE = 20
"""A scene ends once it has been mostly gaps for this many moments."""


class Scene:
    """One arrangement of domains and seats, which moments share for as long as it suits them."""

    def __init__(self) -> None:
        self._ring: list[str] = []
        self._grids: dict[str, Cell] = {}
        """Each domain's columns and rows."""
        self._recovering: set[str] = set()
        self._seats: Seats = {}
        self._homes: dict[str, str] = {}
        self._sparse_for = 0
        self._boxes: dict[str, Box] | None = None

    def suits(self, graph: Graph) -> bool:
        fits = len({*self._ring, *graph.domains}) <= MAX_DOMAINS + 1
        return fits and self._sparse_for < _PATIENCE

    def seat(self, graph: Graph, *, is_aside: bool) -> Seats:
        """An aside, such as a ticket's moment, may borrow a cell but puts nobody out for good."""
        present = {node.id: node.domain for node in graph.nodes if node.kind != "recovery"}
        seats, homes = self._seats.copy(), self._homes | present
        leanings = self._leanings(graph) if present.keys() - seats.keys() else {}
        # Those whose arrows go furthest sideways choose first, since theirs would cross a row.
        for name in sorted(present.keys() - seats.keys(), key=lambda n: (-abs(leanings[n][0]), n)):
            own = {other: cell for other, cell in seats.items() if homes[other] == homes[name]}
            cell = _choose_cell(self._grids[homes[name]], own, present, leanings[name])
            seats = {other: at for other, at in seats.items() if own.get(other) != cell}
            seats[name] = cell
        taken = {name: seats[name] for name in present}
        if not is_aside or seats.keys() >= self._seats.keys():
            self._seats = {name: at for name, at in seats.items() if name not in taken} | taken
            self._homes = {name: homes[name] for name in self._seats}
        return taken

    def plan(self, graph: Graph, seats: Seats) -> Plan:
        boxes = self._boxes = self._boxes or self._measure()
        places = {}
        for node in graph.nodes:
            box, rows = boxes[node.domain], self._grids[node.domain][1]
            # Recoveries face the middle of the ring, and the domain's name faces out.
            top = box.y + _CELL_HEIGHT // 2 + (0 if box.label_below else _LABEL_HEIGHT)
            if node.kind == "recovery":
                x, row = box.width // 2, 0 if box.label_below else rows
            else:
                column, row = seats[node.id]
                x = round((column + 0.5) * _CELL_WIDTH)
                row += box.label_below and node.domain in self._recovering
            places[node.id] = box.x + x, top + row * _CELL_HEIGHT
        return Plan(boxes, places)

    def make_room(self, graph: Graph, *, is_aside: bool) -> None:
        before = self._grids.copy(), len(self._recovering)
        if not self._grids.keys() >= set(graph.domains):
            self._extend_ring(graph)
        self._recovering.update(node.domain for node in graph.nodes if node.kind == "recovery")
        most_columns = {1: 6, 2: 4, 3: 3, 4: 3}.get(len(self._ring), 2)
        for domain in self._ring:
            needed = sum(node.domain == domain and node.kind != "recovery" for node in graph.nodes)
            columns, rows = self._grids.get(domain, (1, 0))
            while columns * rows < needed:
                if columns <= rows and columns < most_columns:
                    columns += 1
                else:
                    rows += 1
            self._grids[domain] = columns, rows
        if before != (self._grids, len(self._recovering)):
            self._boxes = None
        if not is_aside:
            cells = sum(columns * rows for columns, rows in self._grids.values())
            is_sparse = cells > max(_LEAST_CELLS, 4 * len(graph.nodes))
            self._sparse_for = self._sparse_for + 1 if is_sparse else 0

    def _extend_ring(self, graph: Graph) -> None:
        """Domains that wait for each other become neighbours."""
        between: nx.Graph[str] = nx.empty_graph(graph.domains)
        home = {node.id: node.domain for node in graph.nodes}
        between.add_edges_from(sorted((home[it.source], home[it.target]) for it in graph.links))
        self._ring = list(dict.fromkeys([*self._ring, *nx.dfs_preorder_nodes(between)]))

    def _leanings(self, graph: Graph) -> dict[str, Point]:
        """For each node, the way to the domains of those that it waits with."""
        bearings = _bearings(self._ring)
        place = {node.id: bearings[node.domain] for node in graph.nodes}
        leanings = dict.fromkeys(place, (0.0, 0.0))
        for link in graph.links:
            for one, other in permutations((link.source, link.target)):
                (x, y), here, there = leanings[one], place[one], place[other]
                leanings[one] = x + there[0] - here[0], y + there[1] - here[1]
        return leanings

    def _measure(self) -> dict[str, Box]:
        bearings = _bearings(self._ring)
        sizes = {
            domain: (
                columns * _CELL_WIDTH,
                max(1, rows + (domain in self._recovering)) * _CELL_HEIGHT + _LABEL_HEIGHT,
            )
            for domain, (columns, rows) in self._grids.items()
        }
        return {
            domain: Box(
                round(x - sizes[domain][0] / 2),
                round(y - sizes[domain][1] / 2),
                *sizes[domain],
                label_below=bearings[domain][1] > 0.1,
            )
            for domain, (x, y) in _centres(bearings, sizes).items()
        }


def _choose_cell(grid: Cell, taken: Seats, present: Container[str], leaning: Point) -> Cell:
    """One that nobody has had, or else that of the node that has been absent for longest."""
    if unused := set(product(range(grid[0]), range(grid[1]))).difference(taken.values()):
        return min(unused, key=lambda at: (-at[0] * leaning[0] - at[1] * leaning[1], at))
    return next(cell for name, cell in taken.items() if name not in present)


def _bearings(ring: list[str]) -> dict[str, Point]:
    """Clockwise. An odd ring has one domain on top, and an even one begins left of the top."""
    turn = -math.pi / 2 - (0 if len(ring) % 2 else math.pi / max(1, len(ring)))
    angles = (turn + 2 * math.pi * index / len(ring) for index in range(len(ring)))
    return {domain: (math.cos(at), math.sin(at)) for domain, at in zip(ring, angles, strict=True)}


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
        return width + height + 10 * max(0, width - _WIDEST)

    shapes = [(least_scale(tenths / 10), tenths / 10) for tenths in range(3, 21)]
    return min((stretched(scale, scale * flatness) for scale, flatness in shapes), key=extent)


class Stage:
    """Seats each moment's nodes, once."""

    def __init__(self) -> None:
        self._current = Scene()
        self._seated: dict[int, tuple[Scene, Seats]] = {}

    def arrange(self, graphs: dict[int, Graph], asides: Container[int]) -> dict[int, Plan]:
        """Takes and returns by moment, in order of time. Other moments are forgotten."""
        # Every box has its size before anyone is seated, so that the first to come can choose well.
        scenes = {
            moment: self._scene_for(graph, moment in asides)
            for moment, graph in graphs.items()
            if moment not in self._seated
        }
        seated = self._seated | {
            moment: (scene, scene.seat(graphs[moment], is_aside=moment in asides))
            for moment, scene in scenes.items()
        }
        self._seated = {moment: seated[moment] for moment in graphs}
        return {
            moment: scene.plan(graphs[moment], seats)
            for moment, (scene, seats) in self._seated.items()
        }

    def _scene_for(self, graph: Graph, is_aside: bool) -> Scene:
        scene = self._current if self._current.suits(graph) else Scene()
        if not is_aside:
            self._current = scene
        scene.make_room(graph, is_aside=is_aside)
        return scene
