"""What can befall a store: a disk that is really full, and a Valkey that stands still."""

import errno
import signal
import subprocess

from tests.support.needs import missing
from tests.support.valkey import Valkey


class SmallDisk:
    """A file system of its own, in memory."""

    def __init__(self, path, size_mb, kind="tmpfs"):
        self.path, self._size_mb, self._kind = path, size_mb, kind

    def fill(self):
        with (self.path / "filler").open("ab", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(1 << 16))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def free(self):
        (self.path / "filler").unlink()

    def __enter__(self):
        self.path.mkdir()
        if subprocess.run(["mount", "-t", self._kind, "-o", f"size={self._size_mb}m", "none", self.path]).returncode:
            missing(f"the right to mount a {self._kind}")
        return self

    def __exit__(self, *exception):
        subprocess.run(["umount", "--lazy", self.path], check=True)


class PausingValkey(Valkey):
    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)
