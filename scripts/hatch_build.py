"""Puts the binary in the wheel: that of `TRAINER_WHEEL_BINARY`, or else one that cargo builds."""

import os
import platform
import shutil
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Hook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        library, release = platform.libc_ver()
        if library != "glibc":
            raise RuntimeError("trainer runs on Linux with glibc")
        binary = os.environ.get("TRAINER_WHEEL_BINARY") or self.build()
        build_data["shared_scripts"] = {str(binary): "trainer"}
        build_data["pure_python"] = False
        # The binary may need all of the glibc that it was linked with.
        build_data["tag"] = f"py3-none-manylinux_{release.replace('.', '_')}_{platform.machine()}"

    def build(self) -> Path:
        if not shutil.which("cargo"):
            raise RuntimeError("building trainer needs Rust; install that, or a wheel of trainer")
        command = ["cargo", "build", "--release", "--locked", "--workspace", "--bin=trainer"]
        subprocess.run(command, cwd=self.root, check=True)
        return Path(self.root, os.environ.get("CARGO_TARGET_DIR", "target"), "release/trainer")
