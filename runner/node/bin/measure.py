"""Measures TCP to other nodes, and answers their measurements, until its input closes.

Run as a program. Each line of input is a request in JSON, and gets one line in reply.
"""

from __future__ import annotations

import hmac
import json
import os
import queue
import socket
import statistics
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

MARK = "muster-measure"
_ECHO, _SINK = b"e", b"s"
_STREAMS = 4  # EC2 caps a single flow well below an instance's bandwidth
_BLOCK = 1 << 18
_TRIPS = 30
_TIMEOUT = 10
_COUNT = struct.Struct("!Q")


def listen(address: str, token: bytes) -> int:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    server = socket.create_server((address, 0), family=family)

    def accept() -> None:
        while True:
            threading.Thread(target=_answer, args=(server.accept()[0], token), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return int(server.getsockname()[1])


def measure(address: str, port: int, token: bytes, seconds: float) -> dict[str, float]:
    def connect(mode: bytes) -> socket.socket:
        peer = socket.create_connection((address, port), timeout=_TIMEOUT)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        peer.sendall(token + mode)
        return peer

    def flood(_: int) -> int:
        block = os.urandom(_BLOCK)  # a tunnel may compress zeros
        with connect(_SINK) as peer:
            while time.perf_counter() < started + seconds:
                peer.send(block)
            peer.shutdown(socket.SHUT_WR)
            # The receiver's count, since what is sent may only have reached a buffer.
            return int(_COUNT.unpack(_read(peer, _COUNT.size))[0])

    trips: list[float] = []
    with connect(_ECHO) as peer:
        while len(trips) < _TRIPS and sum(trips) < 1:
            started = time.perf_counter()
            peer.sendall(b".")
            _read(peer, 1)
            trips.append(time.perf_counter() - started)
    with ThreadPoolExecutor(_STREAMS) as pool:
        started = time.perf_counter()
        total = sum(pool.map(flood, range(_STREAMS)))
        elapsed = time.perf_counter() - started
    return {"gbps": total * 8 / elapsed / 1e9, "latency_ms": statistics.median(trips) * 1000}


def _answer(peer: socket.socket, token: bytes) -> None:
    with peer, suppress(OSError):
        peer.settimeout(_TIMEOUT)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if not hmac.compare_digest(_read(peer, len(token)), token):
            return
        if _read(peer, 1) == _ECHO:
            while data := peer.recv(1):
                peer.sendall(data)
        else:
            buffer, total = bytearray(_BLOCK), 0
            while size := peer.recv_into(buffer):
                total += size
            peer.sendall(_COUNT.pack(total))


def _read(peer: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := peer.recv(size - len(data))):
            raise ConnectionError("the other end closed the connection")
        data += more
    return data


def _reply(request: dict[str, Any]) -> dict[str, Any]:
    address, token = request["address"], request["token"].encode()
    try:
        if "port" in request:
            return measure(address, request["port"], token, request["seconds"])
        return {"port": listen(address, token)}
    except OSError as error:
        return {"error": error.strerror or str(error)}


def main() -> None:
    requests: queue.Queue[str] = queue.Queue()

    def read() -> None:
        for line in sys.stdin:
            requests.put(line)
        os._exit(0)  # the runner has gone, perhaps in the middle of a measurement

    threading.Thread(target=read, daemon=True).start()
    while True:
        # The newline ends whatever a login script printed.
        print(f"\n{MARK}", json.dumps(_reply(json.loads(requests.get()))), flush=True)


if __name__ == "__main__":
    main()
