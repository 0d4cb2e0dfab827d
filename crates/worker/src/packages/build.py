"""Builds a Python environment with uv, and prepares it to be shared by jobs that run elsewhere.

It runs on the image's own Python, from 3.8, in the job's folder.

    build.py STEP REQUEST      STEP is `resolve` or `install`, and REQUEST is the worker's JSON file
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import platform
import re
import shutil
import site
import subprocess
import sys
import urllib.request
import zipfile
from importlib import metadata
from pathlib import Path

UV_VERSION = "0.14.0"
# For each machine: where its wheel is, the end of the wheel's name, and the wheel's SHA-256.
UV_WHEELS = {
    "linux x86_64": (
        "68/ba/1a01887e40acfd13ac021213936e7d120ff6c3bc938b61a1a6bec2159a3a",
        "musllinux_1_1_x86_64",
        "f8931a38a233d76dcd5ce36056d53d5e9cd3d68b0eecbd8a4efdf059abdd731c",
    ),
    "linux aarch64": (
        "c3/9c/539451da25a0501c0512317f41678d73a97601e29693ea0737a4b3967c24",
        "manylinux2014_aarch64.manylinux_2_17_aarch64.musllinux_1_1_aarch64",
        "8e0f49f43a6b8dffa1101e53543e751f8ef2b89e2554b820dfd556bc4a4ae3c3",
    ),
    "darwin arm64": (
        "4f/b6/53273f03693939d28b735d44d37dadd578187efefab8f91e1b3fdfb5dbfe",
        "macosx_11_0_arm64",
        "facb765f1064d5831935155ff350e181a691aeb57671edac3df03e4fc19c43ee",
    ),
}
TOOLKIT = "/usr/local/cuda/lib64"
# The worker puts each job's own folder in the place of this.
WORKDIR = b"@STOKER_WORKDIR@"
# How a script that uv has made finds the Python beside it.
OWN_FOLDER = b'"$(dirname -- "$(realpath -- "$0")")"'


def fetch_uv(to: Path) -> None:
    """Downloads the pinned uv."""
    fix = "install uv on PATH, or use an image that has it"
    machine = f"{sys.platform} {platform.machine()}"
    if machine not in UV_WHEELS:
        sys.exit(f"error: there is no uv to fetch for {machine}; {fix}")
    folder, tag, expected = UV_WHEELS[machine]
    url = f"https://files.pythonhosted.org/packages/{folder}/uv-{UV_VERSION}-py3-none-{tag}.whl"
    print(f"Fetching uv {UV_VERSION}", flush=True)
    try:
        wheel = urllib.request.urlopen(url, timeout=60).read()
    except OSError as error:
        sys.exit(f"error: cannot fetch uv ({error}); {fix}")
    if hashlib.sha256(wheel).hexdigest() != expected:
        sys.exit(f"error: the uv that was fetched does not have the expected hash; {fix}")
    to.write_bytes(zipfile.ZipFile(io.BytesIO(wheel)).read(f"uv-{UV_VERSION}.data/scripts/uv"))
    to.chmod(0o755)


def configure_uv(folder: Path) -> None:
    """Sets uv's variables. The job's own come before the defaults, and after the rest."""
    # Or a private package's name would be looked for in the public index.
    for name in ("INDEX_URL", "EXTRA_INDEX_URL"):
        if f"PIP_{name}" in os.environ:
            os.environ.setdefault(f"UV_{name}", os.environ[f"PIP_{name}"])
    os.environ.setdefault("UV_PYTHON_PREFERENCE", "system")
    # The project's code would be copied in, and the key does not cover it.
    os.environ.pop("UV_NO_EDITABLE", None)
    os.environ.update(
        UV_PROJECT_ENVIRONMENT=str(folder),
        UV_PYTHON_DOWNLOADS="never",
        # A hard link would let a change to uv's cache reach the environment.
        UV_LINK_MODE="copy",
        # Bytecode is then the same in every build, and a job that edits a source is still obeyed.
        PYC_INVALIDATION_MODE="CHECKED_HASH",
        PYTHONHASHSEED="0",
    )


def installed(folder: Path, packages: Path) -> dict[str, str]:
    """Each package's version."""
    settings = dict(
        line.split(" = ", 1) for line in (folder / "pyvenv.cfg").read_text().splitlines()
    )
    versions = {"python": settings["version_info"]}
    for package in metadata.distributions(path=[str(packages)]):
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        commit = origin.get("vcs_info", {}).get("commit_id")
        versions[package.metadata["Name"]] = package.version + (f" @ {commit}" if commit else "")
    return versions


def needed_cuda(packages: Path) -> int | None:
    """The major version of CUDA without which neither PyTorch nor JAX would find a GPU."""
    words = [it.name for it in packages.glob("jax_cuda*_plugin")]
    words += [it.read_text() for it in packages.glob("torch/version.py")]
    majors = re.findall(r"^(?:jax_cuda|cuda\b[^=]*= ')(\d+)", "\n".join(words), re.MULTILINE)
    oldest = min(map(int, majors), default=None)
    # NVIDIA's images have this to run their own CUDA on an older driver.
    is_bridged = any(Path("/usr/local").glob(f"cuda-{oldest}*/compat/libcuda.so.*"))
    return None if is_bridged else oldest


def in_image(library: str, version: str) -> Path | None:
    """The image's copy of one of NVIDIA's libraries, if the name that it links to has this version.

    Their bytes may differ, because a wheel's copy has been told where the other wheels are.
    """
    for folder in [TOOLKIT, f"/usr/lib/{platform.machine()}-linux-gnu", "/usr/lib64"]:
        path = Path(folder, library).resolve()
        numbers = path.name.partition(".so.")[2].split(".")
        if path.is_file() and len(numbers) > 2 and numbers == version.split(".")[: len(numbers)]:
            return path
    return None


def link_cuda(packages: Path) -> None:
    """Replaces each of NVIDIA's libraries that the image has too with a link to the image's."""
    saved = 0
    for package in metadata.distributions(path=[str(packages)]):
        name = re.fullmatch(r"nvidia[-_].+?(?:[-_]cu(\d+))?", package.metadata["Name"])
        # One version of cuDNN or NCCL is built for several of CUDA's.
        if not name or (name[1] and not Path(TOOLKIT, f"libcudart.so.{name[1]}").exists()):
            continue
        for library in (packages / it for it in package.files or [] if ".so." in it.name):
            if library.is_file() and (same := in_image(library.name, package.version)):
                saved += library.stat().st_size
                library.unlink()
                library.symlink_to(same)
    if saved:
        print(f"Left out {saved >> 20} MiB of CUDA libraries that the image has")


def share(folder: Path, packages: Path, extends_image: bool) -> None:
    """Takes out what is particular to this build."""
    # The URL that a package came from may hold a secret, and uv's own notes hold times.
    notes = ("direct_url.json", "uv_cache.json")
    for record in packages.glob("*.dist-info/RECORD"):
        for name in notes:
            record.with_name(name).unlink(missing_ok=True)
        rows = record.read_bytes().splitlines(keepends=True)
        gone = tuple(f"{record.parent.name}/{name},".encode() for name in notes)
        record.write_bytes(b"".join(row for row in rows if not row.startswith(gone)))

    # Each job gets its own copy of these. An editable install points at the job's own folder.
    own, here = folder / "each-job", os.getcwdb()
    own.mkdir()
    for path in [*packages.glob("*.pth"), *packages.glob("*.py")]:
        if here in (text := path.read_bytes()):
            (own / path.name).write_bytes(text.replace(here, WORKDIR))
            path.unlink()
    if extends_image and packages.parent.name == "python{}.{}".format(*sys.version_info):
        lines = [f"import site; site.addsitedir({it!a})\n" for it in site.getsitepackages()]
        (own / "stoker-image.pth").write_text("".join(lines))

    # Each job has a copy of each script, so there is no link to follow, and BusyBox would complain.
    for path in folder.glob("bin/*"):
        if not path.is_symlink() and path.is_file() and OWN_FOLDER in (text := path.read_bytes()):
            path.write_bytes(text.replace(OWN_FOLDER, b'"${0%/*}"'))
    # Or `pip` would be another Python's, and install where the job cannot see it.
    if not (pip := folder / "bin/pip").exists():
        pip.write_text('#!/bin/sh\nexec "${0%/*}/python" -m pip "$@"\n')
        pip.chmod(0o755)
        shutil.copy(pip, folder / "bin/pip3")


def main() -> None:
    step, request_file = sys.argv[1], Path(sys.argv[2])
    request = json.loads(request_file.read_text(encoding="utf-8"))
    folder, ((kind, manifest),) = Path(request["folder"]), request["manifest"].items()
    program = shutil.which("uv") or str(folder / "uv")
    configure_uv(folder)

    def uv(*arguments: str) -> None:
        # uv itself fills a variable in only if it is in a URL.
        text = re.sub(r"\$\{(\w+)}", lambda it: os.environ.get(it[1], it[0]), manifest)
        if status := subprocess.run([program, *arguments], input=text.encode()).returncode:
            sys.exit(128 - status if status < 0 else status)

    if kind == "project":
        python = ["--project", manifest]
        is_locked = Path(manifest, "uv.lock").exists()
        install = ["sync", *python, *(["--locked"] if is_locked else [])]
    else:
        # pip takes a version from whichever index has it. This still asks the extra ones first.
        os.environ.setdefault("UV_INDEX_STRATEGY", "unsafe-first-match")
        python = ["--python", sys.executable]
        file = manifest if kind == "pylock" else "-"
        install = ["pip", "install", "--python", str(folder), f"--requirement={file}"]

    if step == "resolve":
        if not Path(program).exists():
            fetch_uv(Path(program))
        uv("venv", "--quiet", "--relocatable", "--allow-existing", *python, str(folder))
        uv(*install, "--quiet", "--dry-run")
    else:
        uv(*install, "--compile-bytecode")
        (folder / "uv").unlink(missing_ok=True)
        (packages,) = folder.glob("lib/*/site-packages")
        contents = {"versions": installed(folder, packages), "cuda": needed_cuda(packages)}
        share(folder, packages, request["extends_image"])
        if request["is_image_pinned"]:
            link_cuda(packages)
        (folder / "contents.json").write_text(json.dumps(contents, sort_keys=True))


main()
