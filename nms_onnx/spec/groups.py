"""`--group`: classes that suppress each other, or that become one (docs/options.md).

A group lists classes by the network's numbers. Merging renumbers them: a merged class takes the place of its lowest
member, and later classes move down. Results, and every other option, use the new numbers.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Group(NamedTuple):
    name: str | None  # of the class that its members become. None: they keep their labels
    members: tuple[int, ...]  # rising

    def __str__(self) -> str:
        """The stored form, such as "vehicle=#2,#7"."""
        return (f"{self.name}=" if self.name else "") + ",".join(f"#{number}" for number in self.members)


def split_group(text: str) -> tuple[str | None, list[str]]:
    """The name, if any, and the classes of a group such as "vehicle=car,truck"."""
    name, _, members = text.partition("=") if "=" in text else ("", "", text)
    return name.strip() or None, [member.strip() for member in members.split(",") if member.strip()]


class Groups(NamedTuple):
    merged: tuple[Group, ...]
    shared: tuple[Group, ...]  # those whose members keep their labels

    @classmethod
    def read(cls, stored: Sequence[str]) -> "Groups":
        groups = [
            Group(name, tuple(int(member.removeprefix("#")) for member in members))
            for name, members in map(split_group, stored)
        ]
        return cls(tuple(x for x in groups if x.name), tuple(x for x in groups if not x.name))

    @property
    def least_classes(self) -> int:
        """How many classes the network must have."""
        return max((max(group.members) + 1 for group in (*self.merged, *self.shared)), default=0)

    @property
    def removed(self) -> int:
        """How many fewer classes there are after merging."""
        return sum(len(group.members) - 1 for group in self.merged)

    def list_members(self, count: int) -> list[tuple[int, ...]]:
        """For each class after merging, which of the network's `count` classes it stands for."""
        owners = {number: group.members for group in self.merged for number in group.members}
        return [members for number in range(count) if (members := owners.get(number, (number,)))[0] == number]

    def list_leaders(self) -> list[int]:
        """For each class after merging, the lowest class that it competes with. Later classes are in no group."""
        firsts = [members[0] for members in self.list_members(self.least_classes)]
        new_numbers = {first: number for number, first in enumerate(firsts)}
        leaders = {number: group.members[0] for group in self.shared for number in group.members}
        return [new_numbers[leaders.get(first, first)] for first in firsts]

    def merge_names(self, names: tuple[str, ...] | None, count: int | None) -> tuple[str, ...] | None:
        """The names after merging, given the network's. Without those, the other classes are named by their numbers."""
        if not self.merged:
            return names
        own = {group.members: group.name for group in self.merged}
        return tuple(
            own.get(members) or (names[members[0]] if names else str(number))
            for number, members in enumerate(self.list_members(count or len(names or ()) or self.least_classes))
        )
