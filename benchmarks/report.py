"""How the web page grows with a run: 250 rows against 2,500, each row with three arms and twelve steps.

Run from the repository: python -m benchmarks.report
"""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.browser import chromium
from tests.support.recorded import recording

ARMS = {"solo": 0, "single-model": 3, "mixture": 3}  # explorers
DRAW = random.Random(1)
WORDS = ["".join(DRAW.choices("etaoinshrdlucmf", k=DRAW.randint(2, 8))) for _ in range(3000)]


def prose(words):
    return " ".join(DRAW.choices(WORDS, k=words))


def record(rows):
    with recording(tuple(ARMS)) as it:
        for row in map(str, range(rows)):
            it.row(row, prose(150))
            for arm, explorers in ARMS.items():
                for phase in ["explore"] * explorers + ["solve"]:
                    last = it.step(row, arm, phase, files={"answer.md": it.file("answer.md", prose(800))})
                it.step(row, arm, "grade", stage="judge", fields={"correct": True})
                it.trial(row, arm, DRAW.random() < 0.4, files=last.files, fields={"answer": prose(2)})
    return it.run.id


def measure(rows, folder):
    page, run = folder / f"{rows}.html", record(rows)
    writer = subprocess.Popen([sys.executable, "-m", "agentteam", "report", run, "--html", str(page)])
    _, status, used = os.wait4(writer.pid, 0)
    assert status == 0
    with chromium(folder / f"profile-{rows}") as browser:
        browser.call("Performance.enable")
        browser.open(page)
        opened = cpu_seconds(browser)
        browser.click("#grid tbody tr:last-child a")
        browser.until("document.querySelector('#detail').open")
        return {
            "writing, CPU seconds": used.ru_utime + used.ru_stime,
            "writing, peak MB": used.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3),
            "page, MB": page.stat().st_size / 1e6,
            "opening it, CPU seconds": opened,
            "opening a row, CPU seconds": cpu_seconds(browser) - opened,
        }


def cpu_seconds(browser):
    """Of the tab's process, once it has drawn what there is."""
    browser.js("new Promise(drawn => requestAnimationFrame(() => requestAnimationFrame(drawn)))")
    return next(it["value"] for it in browser.call("Performance.getMetrics")["metrics"] if it["name"] == "ProcessTime")


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AGENTTEAM_HOME"] = folder
        small, large = (measure(rows, Path(folder)) for rows in (250, 2500))
    print(f"{'':28}{'250 rows':>10}{'2,500':>10}{'ratio':>8}")
    for name in small:
        print(f"{name:28}{small[name]:10.2f}{large[name]:10.2f}{large[name] / small[name]:8.1f}")


if __name__ == "__main__":
    main()
