"""`freezing_fs.py BACKING MOUNT FLAG` shows BACKING at MOUNT. While FLAG exists, every call on it hangs."""

import os
import sys
import time

from fuse import FUSE, Operations

BACKING, MOUNT, FLAG = sys.argv[1:]


def fields(result, prefix):
    return {name: getattr(result, name) for name in dir(result) if name.startswith(prefix) and "_ns" not in name}


class Freezing(Operations):
    use_ns = False

    def __call__(self, name, path, *args):
        while os.path.exists(FLAG):
            time.sleep(0.05)
        return super().__call__(name, BACKING + path, *args)

    def getattr(self, path, fd=None):
        return fields(os.lstat(path), "st_")

    def statfs(self, path):
        return fields(os.statvfs(path), "f_")

    def readdir(self, path, fd):
        return os.listdir(path)

    def create(self, path, mode):
        return os.open(path, os.O_RDWR | os.O_CREAT, mode)

    def read(self, path, size, offset, fd):
        return os.pread(fd, size, offset)

    def write(self, path, data, offset, fd):
        return os.pwrite(fd, data, offset)

    def release(self, path, fd):
        os.close(fd)

    def truncate(self, path, size, fd=None):
        os.truncate(path, size)

    def rename(self, old, new):
        os.rename(old, BACKING + new)

    open, mkdir, rmdir, unlink, chmod = map(staticmethod, (os.open, os.mkdir, os.rmdir, os.unlink, os.chmod))


FUSE(Freezing(), MOUNT, foreground=True, attr_timeout=0, entry_timeout=0)
