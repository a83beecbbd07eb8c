"""moto's S3 and instance metadata with a role. Prints their URLs, and ends with its input."""

import logging
import mmap
import os
import sys
from unittest import mock

from moto.s3.models import FakeKey
from moto.server import ThreadedMotoServer

from tests.rig.cloud.metadata import Metadata

_read_whole = FakeKey.value.fget


def _contents(key: FakeKey) -> bytes | mmap.mmap:
    """moto reads all 2 GB anew for each range, which would punish boto3's smaller parts."""
    if key.size < 10**9:
        return _read_whole(key)
    key._value_buffer.flush()
    return mmap.mmap(key._value_buffer.fileno(), 0, access=mmap.ACCESS_READ)


def main() -> None:
    os.environ["MOTO_S3_DEFAULT_KEY_BUFFER_SIZE"] = "1000000"  # larger parts go to disk
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    FakeKey.value = property(_contents, FakeKey.value.fset)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    metadata = Metadata(mock.Mock(), mock.Mock(role="node"), "AKIASIMULATED")
    print(f"http://127.0.0.1:{server.get_host_and_port()[1]}", metadata.url, flush=True)
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    main()
