"""examples/sb3-ppo, made to leave a mark at its first step, and an index of its wheels."""

import os
import re
import shutil
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .bench import running
from .cluster import NUMBERS

INDEX = "http://198.18.0.1:8080/simple"
# It is the environment's first step, which comes before the optimiser's. The script is silenced,
# because Stoker stops a job that has a GPU and says that it is using the CPU.
FIRST_STEP = """
import os, runpy, sys
from gymnasium.envs.classic_control import CartPoleEnv

mark, sys.stdout = sys.argv.pop(), open(os.devnull, "w")
CartPoleEnv.step = lambda *_: (open(mark, "w").close(), os._exit(0))
runpy.run_path("train.py", run_name="__main__")
"""


def kit(name: str) -> Path:
    """One of the folders that `benches/first-step` has made."""
    return Path(os.environ["KIT"], name)


def code(where: Path) -> Path:
    copy = Path(shutil.copytree("examples/sb3-ppo", where / "code"))
    (copy / "first_step.py").write_text(FIRST_STEP)
    return copy


def to_first_step(marks: Path, run: Callable[[str], object]) -> float:
    """`run` is given the name of a mark, and returns when its job has ended."""
    mark, began = marks / f"step-{next(NUMBERS)}", time.time()
    run(mark.name)
    return mark.stat().st_mtime - began


@contextmanager
def index(where: Path) -> Iterator[None]:
    """Like PyPI, it gives a wheel's metadata apart from the wheel."""
    for wheel in kit("wheels").iterdir():
        project = where / "simple" / re.sub(r"[_.]+", "-", wheel.name.split("-")[0]).lower()
        project.mkdir(parents=True, exist_ok=True)
        (project / wheel.name).symlink_to(wheel)
        with zipfile.ZipFile(wheel) as files:
            (name,) = (it for it in files.namelist() if re.fullmatch(r"[^/]+/METADATA", it))
            (project / f"{wheel.name}.metadata").write_bytes(files.read(name))
        with (project / "index.html").open("a") as page:
            page.write(f'<a href="{wheel.name}" data-core-metadata="true">{wheel.name}</a>\n')
    with running(where, "busybox", "httpd", "-f", "-p", "198.18.0.1:8080"):
        yield
