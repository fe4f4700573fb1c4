"""Builds the stand-in for NVML, and sets its GPUs' values."""

import subprocess
from pathlib import Path

from collexport.native import compiler

HEAT, POWER_LIMIT = 0x20, 0x4


class Nvml:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        command = [
            *compiler.find_compiler(),
            "-std=c++17",
            "-shared",
            "-fPIC",
            Path(__file__).with_suffix(".cpp"),
        ]
        subprocess.run([*command, "-o", folder / "libnvidia-ml.so.1"], check=True)

    def variables(self, library_path=""):
        return {
            "NVML_STAND_IN": str(self.folder),
            "LD_LIBRARY_PATH": f"{self.folder}:{library_path}".rstrip(":"),
        }

    def set(self, uuid, **values):
        (self.folder / uuid).mkdir(exist_ok=True)
        for name, value in values.items():
            (new := self.folder / "new").write_text(str(value))
            new.replace(self.folder / uuid / name)
