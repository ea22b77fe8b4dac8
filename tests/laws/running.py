"""Running the command line in a world, and counting what each law really compared."""

import io
import json
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from saecli.cli.main import main

PASSED, FAILED, REFUSED, UNPROVED, CRASHED = range(5)
NOTHING_COMPARED = "nothing was compared"


class Run(NamedTuple):
    command: str
    code: int
    report: dict
    output: str

    @property
    def has_verdict(self):
        return self.code in (PASSED, FAILED, UNPROVED) and bool(self.report)

    @property
    def results(self):
        if "results" in self.report:
            return [*self.report["results"], *self.report["direct"]]
        return [self.report] if "threat" in self.report else []

    @property
    def figures(self):
        """By attacker, goal, budget and release."""
        figures = {}
        for result in self.results:
            threat, models = result["threat"], result["models"]
            rates = (result["support"] or {}).get("highest_asr") or [m["asr"] for m in models]
            for model, rate in zip(models, rates, strict=True):
                asked = threat["knowledge"]["release"], result["target"], result["eps"]
                figures[*asked, Path(model["path"]).stem] = rate
        return figures

    def __str__(self):
        detail = " ".join(self.output.split())[-300:] if self.code in (REFUSED, CRASHED) else ""
        if self.code == UNPROVED:
            checks = self.report.get("blockers") or self.report.get("claims")
            detail = checks[0]["detail"] if checks else ""
        return f"`saecli {self.command}` exits with {self.code} {detail}"


class Record:
    """All that was run in a world, and all that the laws made of it."""

    def __init__(self):
        self.runs, self.breaches, self.compared = [], [], Counter()

    def run(self, name, flags):
        report = Path("report.json")
        report.unlink(missing_ok=True)
        words, output = [name, "models", "--json", str(report)], io.StringIO()
        for flag, value in flags.items():
            words.append(f"--{flag}" if value is True else f"--{flag}={value}")
        try:
            with redirect_stdout(output), redirect_stderr(output):
                main(words)
        except SystemExit as stop:
            content = json.loads(report.read_text()) if report.exists() else {}
            self.runs.append(Run(" ".join(words), stop.code or 0, content, output.getvalue()))
        if self.runs[-1].code == CRASHED:
            self.breaches.append(f"Law 4: {self.runs[-1]}")
        return self.runs[-1]

    def expect(self, law, holds, breach):
        """One comparison of something that saecli gave with something that is known."""
        self.compared[law] += 1
        if not holds:
            self.breaches.append(f"Law {law}: {breach}")

    def outcome(self, *laws):
        """The breaches. Any of those laws that compared nothing hasn't held either."""
        last = self.runs[-1]
        idle = [f"Law {law}: {NOTHING_COMPARED}; {last}" for law in laws if not self.compared[law]]
        return self.breaches + idle
