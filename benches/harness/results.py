"""What is measured, and how sides take turns."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from .process import Stopped

OURS = "Cairnflow"


@dataclass
class Side:
    name: str
    seconds: list[float] = field(default_factory=list)
    peak_mb: list[int] = field(default_factory=list)
    # Its quality, or why it has no time.
    answer: str = ""
    is_peer: bool = False

    def median(self) -> float | None:
        return statistics.median(self.seconds) if self.seconds else None

    def add(self, seconds: float, peak_mb: int | None = None) -> "Side":
        self.seconds.append(seconds)
        self.peak_mb += [peak_mb] if peak_mb else []
        return self


@dataclass
class Case:
    """One job. Where it has peers, the first side is Cairnflow."""

    name: str
    sides: list[Side]
    # Answers that were not as good as they should be.
    faults: list[str] = field(default_factory=list)

    def fastest_peer(self) -> Side | None:
        peers = [side for side in self.sides if side.is_peer and side.seconds]
        return min(peers, key=lambda side: side.median() or 0, default=None)

    def ratio(self, peer: Side | None) -> float | None:
        ours, theirs = self.sides[0].median(), peer.median() if peer and peer.is_peer else None
        return theirs / ours if ours and theirs else None

    def summary(self) -> str:
        sides = (f"{side.name} {duration(side.median())} {side.answer}".strip() for side in self.sides)
        return f"{self.name}: {'; '.join(sides)}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.1 else f"{seconds:.3g} s"


# Runs once, within a time limit if it is given one, and returns its seconds and any peak memory.
Runner = Callable[[float | None], tuple[float, int | None]]


def race(name: str, ours: Runner, peers: Mapping[str, Runner], turns: int) -> Case:
    """Every peer has a first turn, which ends once it is clearly behind another. The fastest goes on."""
    case = Case(name, [Side(OURS).add(*ours(None))])
    for peer, runner in peers.items():
        best = case.fastest_peer()
        case.sides.append(Side(peer, is_peer=True))
        try:
            # The limit is on the whole process, so it allows for start-up.
            case.sides[-1].add(*runner(1.2 * best.seconds[0] + 4 if best else None))
        except Stopped as stopped:
            case.sides[-1].answer = str(stopped)
    fastest = case.fastest_peer()
    for _ in range(turns - 1):
        case.sides[0].add(*ours(None))
        if fastest:
            fastest.add(*peers[fastest.name](None))
    return case
