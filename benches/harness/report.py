"""The results as JSON, as a Markdown table and as a chart."""

import json
from dataclasses import asdict
from pathlib import Path

from .chart import Bar, chart
from .results import Case, Side, duration


class Results:
    """A suite that is not run again keeps its earlier results, if they had the same settings."""

    def __init__(self, folder: Path, settings: dict[str, str]) -> None:
        self.folder, self.settings = folder, settings
        self.suites: dict[str, list[Case]] = {}
        file = folder / "results.json"
        if file.exists() and (earlier := json.loads(file.read_text()))["settings"] == settings:
            for suite, cases in earlier["suites"].items():
                self.suites[suite] = [
                    Case(case["name"], [Side(**side) for side in case["sides"]], case["faults"]) for case in cases
                ]

    def save(self, suite: str, cases: list[Case]) -> None:
        self.suites[suite] = cases
        suites = {
            suite: [asdict(case) | {"ratio": case.ratio(case.fastest_peer())} for case in cases]
            for suite, cases in self.suites.items()
        }
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "results.json").write_text(json.dumps({"settings": self.settings, "suites": suites}, indent=1))
        (self.folder / "results.md").write_text(self.table(), encoding="utf-8")
        (self.folder / "results.svg").write_text(chart(self.bars(), self.settings["machine"]), encoding="utf-8")

    def table(self) -> str:
        lines = ["; ".join(f"{name}: {value}" for name, value in self.settings.items())]
        for suite, cases in self.suites.items():
            lines += [
                "",
                f"## {suite}",
                "",
                "| Case | Side | Median | Runs | Peak MB | Ratio | Answer |",
                "|---" * 7 + "|",
            ]
            lines += [row(case, side) for case in cases for side in case.sides]
            lines += [f"\nFAULT in {case.name}: {fault}" for case in cases for fault in case.faults]
        return "\n".join(lines) + "\n"

    def bars(self) -> list[Bar]:
        """A case whose answer was not as good has no bar."""
        return [
            Bar(f"{suite}: {case.name}", ratio, peer.name)
            for suite, cases in self.suites.items()
            for case in cases
            if (peer := case.fastest_peer()) and (ratio := case.ratio(peer)) and not case.faults
        ]


def row(case: Case, side: Side) -> str:
    name, ratio = case.name if side is case.sides[0] else "", case.ratio(side)
    cells = [name, side.name, duration(side.median()), len(side.seconds) or "", max(side.peak_mb, default="")]
    return "| " + " | ".join(map(str, [*cells, f"{ratio:.1f}" if ratio else "", side.answer])) + " |"
