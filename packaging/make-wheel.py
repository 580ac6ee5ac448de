#!/usr/bin/env python3
"""Packs a finished build as a Python wheel: make-wheel.py BUILD OUTPUT

The wheel has the module in python/, with an installation below it: the command, the library, the
helpers, the plugins and the page.
"""

import base64
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FIRST_ZIP_TIME = 315532800  # 1980, before which the format has no dates


def install(build: Path, prefix: Path) -> None:
    # With DESTDIR, the parts that have absolute places stay out of the system too.
    stage = prefix.with_name("stage")
    for component in ("runtime", "server"):
        command = ["cmake", "--install", str(build), "--prefix", "/prefix", "--strip"]
        environment = os.environ | {"DESTDIR": str(stage)}
        subprocess.run(
            [*command, "--component", component],
            env=environment,
            stdout=subprocess.DEVNULL,
            check=True,
        )
    (stage / "prefix").rename(prefix)
    shutil.rmtree(stage)
    for unused in (
        "etc",
        "lib/systemd",
        "share/man",
        "share/bash-completion",
        "share/fish",
        "share/zsh",
    ):
        shutil.rmtree(prefix / unused, ignore_errors=True)

    # A wheel cannot hold links, so the library takes the name of its SONAME.
    for link in list(prefix.rglob("*")):
        if link.is_symlink():
            link.resolve().replace(link)


def carry_libraries(prefix: Path) -> str:
    """Returns the wheel's platform tag, which says where it runs."""
    if not (shutil.which("patchelf") and shutil.which("dpkg-query")):
        print("without patchelf and dpkg, the wheel needs this system's libraries", file=sys.stderr)
        return f"linux_{platform.machine()}"
    subprocess.run([ROOT / "packaging/carry-libraries.sh", prefix], check=True)
    major, minor, *_ = platform.libc_ver()[1].split(".")
    return f"manylinux_{major}_{minor}_{platform.machine()}"


def metadata(version: str, tag: str) -> dict[str, str]:
    return {
        "METADATA": f"Metadata-Version: 2.1\nName: backplane\nVersion: {version}\n"
        "Summary: Runs language models on whatever hardware a machine has\n"
        "Requires-Python: >=3.11\nDescription-Content-Type: text/markdown\n\n"
        + (ROOT / "docs/python.md").read_text(),
        "WHEEL": "Wheel-Version: 1.0\nGenerator: make-wheel.py\n"
        f"Root-Is-Purelib: false\nTag: {tag}\n",
        "entry_points.txt": "[console_scripts]\nbackplane = backplane.__main__:main\n",
        "LICENSE": (ROOT / "LICENSE").read_text(),
    }


def pack(tree: Path, record: str, wheel: Path) -> None:
    """The same files give the same bytes."""
    moment = time.gmtime(max(int(os.environ.get("SOURCE_DATE_EPOCH", 0)), FIRST_ZIP_TIME))
    lines = []
    with zipfile.ZipFile(wheel, "w") as archive:

        def add(name: str, data: bytes, mode: int) -> None:
            entry = zipfile.ZipInfo(name, moment[:6])
            entry.external_attr = mode << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)

        for path in sorted(path for path in tree.rglob("*") if path.is_file()):
            name, data = path.relative_to(tree).as_posix(), path.read_bytes()
            add(name, data, 0o100755 if os.access(path, os.X_OK) else 0o100644)
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
            lines.append(f"{name},sha256={digest},{len(data)}\n")
        add(record, "".join([*lines, f"{record},,\n"]).encode(), 0o100644)


def main(build: Path, output: Path) -> None:
    cache = (build / "CMakeCache.txt").read_text()
    (version,) = re.findall(r"^CMAKE_PROJECT_VERSION:\w+=(.*)$", cache, re.MULTILINE)
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder)
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / "python/backplane", tree / "backplane", ignore=ignored)
        install(build, tree / "backplane/prefix")
        tag = f"py3-none-{carry_libraries(tree / 'backplane/prefix')}"

        information = f"backplane-{version}.dist-info"
        (tree / information).mkdir()
        for name, text in metadata(version, tag).items():
            (tree / information / name).write_text(text)
        output.mkdir(parents=True, exist_ok=True)
        wheel = output / f"backplane-{version}-{tag}.whl"
        pack(tree, f"{information}/RECORD", wheel)
    print(wheel)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
