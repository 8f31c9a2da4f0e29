"""Finding out that a rank has made a save which the others did not.

A snapshot is a count of calls to `save`, so from then on the ranks would never again meet in one. Only after a failure
do they tell each other which step each count was for, so a healthy save still talks to no other rank.
"""

from collections.abc import Callable

_REMEMBERED = 16


class Alignment:
    def __init__(self, post: Callable[[str, str], list[str]], rank: int) -> None:
        self._post, self._rank = post, rank
        self._steps: dict[int, int] = {}
        """By count, for the saves since the last commit."""
        self._in_doubt = False

    def begun(self, count: int, step: int) -> None:
        self._steps[count] = step
        self._steps.pop(count - _REMEMBERED, None)
        if self._in_doubt:
            self._others(count)

    def committed(self, count: int) -> None:
        self._in_doubt = False
        for earlier in [each for each in list(self._steps) if each <= count]:
            self._steps.pop(earlier, None)

    def failed(self, count: int) -> str | None:
        """The reason for a failure, if another rank saved the same step under a lower count."""
        self._in_doubt = True
        others = {each: self._others(each) for each in list(self._steps)}
        step = self._steps.get(count)
        behind = {rank for each, steps in others.items() if each < count for rank in steps if steps[rank] == step}
        behind -= {rank for rank, theirs in others.get(count, {}).items() if theirs == step}
        return out_of_step(min(behind)) if behind else None

    def is_taken(self, count: int, step: int) -> bool:
        """Whether another rank has used this count for a step that this one has left behind."""
        return self._in_doubt and not (set(self._steps.values()) - {step}).isdisjoint(self._others(count).values())

    def _others(self, count: int) -> dict[int, int]:
        step = self._steps.get(count)
        said = (each.split(":") for each in self._post(str(count), "" if step is None else f"{self._rank}:{step}"))
        return {int(rank): int(theirs) for rank, theirs in said if int(rank) != self._rank}


def out_of_step(rank: int) -> str:
    return f"the ranks were out of step, since another had made a save that rank {rank} had not. They will catch up"
