"""Run the tutorial's code, and copy the images that it writes into the manual. Needs Chromium."""

import re
import shutil
import subprocess
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

DOCS = Path(__file__).resolve().parents[1] / "docs"


def main():
    code_blocks = re.findall(r"```python\n(.*?)```", (DOCS / "tutorial.md").read_text(), re.DOTALL)
    with TemporaryDirectory() as directory, chdir(directory):
        exec("\n".join(code_blocks), {})
        report_url = Path("runs/tutorial/report.html").resolve().as_uri()
        options = ["--headless", "--no-sandbox", "--hide-scrollbars", "--window-size=1000,585"]
        subprocess.run(["chromium", *options, "--screenshot=report.png", report_url], check=True)
        (DOCS / "results/tutorial").mkdir(exist_ok=True)
        for name in ("attack.png", "views.png", "report.png"):
            shutil.copy(name, DOCS / "results/tutorial")


if __name__ == "__main__":
    main()
