"""What Pulumi starts: ask the bridge's server for a port, print it, and end when Pulumi does."""

import json
import os
import select
import socket
import sys
import time


def connect(path, log):
    for _ in range(1200):
        server = socket.socket(socket.AF_UNIX)
        if server.connect_ex(path) == 0:
            return server
        server.close()
        time.sleep(0.05)
    with open(log) as file:
        sys.exit(f"the bridge's server did not start:\n{file.read()}")


def main(path, log):
    pulumi = os.getppid()
    server = connect(path, log)
    env = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    server.sendall(json.dumps(env).encode() + b"\n")
    print(server.makefile().readline(), end="", flush=True)
    while os.getppid() == pulumi and not select.select([server], [], [], 0.1)[0]:
        pass


if __name__ == "__main__":
    main(*sys.argv[1:])
