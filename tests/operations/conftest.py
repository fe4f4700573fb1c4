import subprocess
from pathlib import Path

import pytest

PACKAGES = Path(__file__).parent / "schemas" / "node_modules"


@pytest.fixture
def node(program, tmp_path):
    """Writes a script beside the published schemas, type-checks or runs it, and returns the errors."""
    compiler = program(str(PACKAGES / ".bin" / "tsc"), "`make test-extended` installs it, with npm")
    tools = {
        ".ts": [
            compiler,
            "--noEmit",
            "--strict",
            "--skipLibCheck",
            "--module",
            "preserve",
            "--lib",
            "es2022",
        ],
        ".mjs": [program("node", "apt install nodejs")],
    }
    (tmp_path / "node_modules").symlink_to(PACKAGES)

    def node(name, source):
        (script := tmp_path / name).write_text(source)
        done = subprocess.run([*tools[script.suffix], name], cwd=tmp_path, capture_output=True, text=True)
        return done.stdout + done.stderr if done.returncode else ""

    return node
