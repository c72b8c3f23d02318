"""The one walker of annotations."""

from dataclasses import dataclass, is_dataclass
from typing import Annotated, ClassVar

from typing_extensions import TypeAliasType

from unknot.values.hints import parts_of, walk


@dataclass
class Base:
    weight: float


@dataclass
class Tree(Base):
    children: "list[Tree]"
    registry: ClassVar[bytes]


def test_it_finds_arguments_metadata_and_what_an_alias_means():
    names = TypeAliasType("names", list[str])
    found = list(parts_of(dict[Annotated[int, "id"], names]))
    assert found == [dict, Annotated, int, "id", names, list, str]
    assert list(walk(list[set[int]])) == [list[set[int]], set[int], int]


def test_it_enters_only_the_classes_that_it_is_told_to_and_each_once():
    assert list(parts_of(Tree)) == [Tree]
    assert list(parts_of(Tree, is_dataclass)) == [Tree, float, list, Tree]
