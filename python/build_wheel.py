#!/usr/bin/env python3
"""Builds the wheel: maturin's, with the drop-in libnccl.so.2 added.

maturin builds one library, and the drop-in must be a second one, since programs that are not
Python preload it too. This module is the package's build backend. As a program, it takes the flags
of `maturin build`.
"""

from __future__ import annotations

import argparse
import base64
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]

DROP_IN = "infiniccl/lib/libnccl.so.2"
"""Where the wheel has it, and where `crates/cli/src/drop_in.rs` looks for it."""

# maturin would advise making itself the build backend.
os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"


def __getattr__(hook: str) -> Any:
    """Leaves the other hooks of a build backend to maturin."""
    if not hook.startswith(("build_", "get_requires_for_", "prepare_metadata_for_")):
        raise AttributeError(hook)
    import maturin

    return getattr(maturin, hook)


def build_wheel(
    wheel_directory: str,
    config_settings: Mapping[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    import maturin

    drop_in = build_drop_in_for_pip(config_settings)
    name: str = maturin.build_wheel(wheel_directory, config_settings, metadata_directory)
    add_drop_in(Path(wheel_directory, name), drop_in)
    return name


def build_editable(
    wheel_directory: str,
    config_settings: Mapping[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    import maturin

    target = ROOT / "python" / DROP_IN
    target.parent.mkdir(exist_ok=True)
    # A rename leaves running programs their old file.
    os.replace(shutil.copy(build_drop_in_for_pip(config_settings), target.parent), target)
    name: str = maturin.build_editable(wheel_directory, config_settings, metadata_directory)
    return name


def build_drop_in_for_pip(config_settings: Mapping[str, Any] | None) -> Path:
    import maturin

    if not shutil.which("cargo") and not os.environ.get("MATURIN_NO_INSTALL_RUST"):
        # maturin has asked for this package, and then finds the same Rust.
        import puccinialin

        os.environ.update(puccinialin.setup_rust())
    return build_drop_in(maturin.get_maturin_pep517_args(config_settings), "release")


def build_drop_in(maturin_flags: Sequence[str], default_profile: str) -> Path:
    """Builds it as maturin builds the extension, so that Cargo compiles what they share once."""
    if "--zig" in maturin_flags:
        sys.exit("--zig is not supported, since the drop-in would need another C library")
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--profile", default=default_profile)
    parser.add_argument("-r", "--release", dest="profile", action="store_const", const="release")
    options = [["--target"], ["--target-dir"], ["--config"], ["--jobs", "-j"]]
    switches = [["--locked"], ["--frozen"], ["--offline"], ["--quiet", "-q"]]
    for names in options:
        parser.add_argument(*names, dest=names[0], action="append", default=[])
    for names in switches:
        parser.add_argument(*names, dest=names[0], action="store_true")
    given = vars(parser.parse_known_args(maturin_flags)[0])

    command = [os.environ.get("CARGO", "cargo"), "build", f"--profile={given['profile']}"]
    command += [f"--manifest-path={ROOT / 'crates/nccl/Cargo.toml'}", "--features=wheel"]
    command += [f"{name}={value}" for name, *_ in options for value in given[name]]
    command += [name for name, *_ in switches if given[name]]
    messages = run([*command, "--message-format=json-render-diagnostics"]).splitlines()
    files = (Path(file) for line in messages for file in json.loads(line).get("filenames", []))
    return next(file for file in files if file.name == "libinfiniccl_nccl.so")


def add_drop_in(wheel: Path, drop_in: Path) -> None:
    """Rewrites `wheel` with `drop_in` in it, and in its list of files."""
    content = drop_in.read_bytes()
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    draft = wheel.with_suffix(".draft")
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(draft, "w") as new:
        added = zipfile.ZipInfo(DROP_IN, old.infolist()[0].date_time)
        added.external_attr = 0o100755 << 16
        new.writestr(added, content, zipfile.ZIP_DEFLATED)
        for entry in old.infolist():
            data = old.read(entry)
            if entry.filename.endswith(".dist-info/RECORD"):
                data = f"{DROP_IN},sha256={digest},{len(content)}\n".encode() + data
            new.writestr(entry, data)
    draft.replace(wheel)


def run(command: Sequence[str]) -> str:
    """Returns the output of a command. One that fails has said why."""
    finished = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", check=False)
    if finished.returncode != 0:
        sys.exit(finished.returncode)
    return finished.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("-o", "--out", type=Path, default=ROOT / "target/wheels")
    arguments, flags = parser.parse_known_args()
    out = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    os.chdir(ROOT)
    drop_in = build_drop_in(flags, "dev")
    with tempfile.TemporaryDirectory(dir=out) as drafts:
        run(["maturin", "build", "--out", drafts, *flags])
        (wheel,) = Path(drafts).glob("*.whl")
        add_drop_in(wheel, drop_in)
        print(wheel.replace(out / wheel.name))


if __name__ == "__main__":
    main()
