"""Finding and running helper programs."""

from __future__ import annotations

import os
import subprocess

from .private_dir import anonymous_file


def which(program: str, env: dict[str, str]) -> str:
    folders = [""] if "/" in program else env.get("PATH", os.defpath).split(":")
    paths = (os.path.join(os.getcwd(), folder, program) for folder in folders)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), "")


def capture(argv: list[str], env: dict[str, str], timeout: float) -> tuple[int, str]:
    """Run a helper, and return its status and output. Into a file, which no daemon that it starts can hold up."""
    with open(anonymous_file(), "rb") as output:
        try:
            process = subprocess.Popen(
                argv, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
        except OSError as error:
            return 127, str(error.strerror)
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            process.kill()
            return 124, ""
        output.seek(max(output.seek(0, os.SEEK_END) - (256 << 10), 0))
        return process.returncode, os.fsdecode(output.read())
