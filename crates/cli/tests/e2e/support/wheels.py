"""Makes small wheels: as a program, `wheels.py FOLDER NAME VERSION [FILE=TEXT...]`, and as a
build back end."""

import sys
import zipfile
from pathlib import Path


def write(folder, name, version, files):
    info = f"{name}-{version}.dist-info"
    files = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
        **files,
    }
    files[f"{info}/RECORD"] = "".join(f"{it},,\n" for it in [*files, f"{info}/RECORD"])
    path = Path(folder, f"{name}-{version}-py3-none-any.whl")
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in files.items():
            wheel.writestr(zipfile.ZipInfo(file), text)
    return path.name


def build_editable(folder, config_settings=None, metadata_directory=None):
    return write(folder, "own", "0", {"own.pth": f"{Path('src').resolve()}\n"})


def build_wheel(folder, config_settings=None, metadata_directory=None):
    return write(folder, "own", "0", {"own.py": Path("src/own.py").read_text()})


if __name__ == "__main__":
    folder, name, version, *more = sys.argv[1:]
    code = f"def main():\n    print('{name} {version}')\n"
    write(
        folder,
        name,
        version,
        {f"{name}/__init__.py": code, **dict(it.split("=", 1) for it in more)},
    )
