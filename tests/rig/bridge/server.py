"""Serve one Pulumi provider to each shim that connects, for as long as that shim lives."""

import json
import socketserver
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from pulumi.runtime.proto import provider_pb2_grpc

from .provider import Provider
from .terraform import Providers


class Shim(socketserver.StreamRequestHandler):
    def handle(self):
        provider = Provider(self.server.providers, json.loads(self.rfile.readline()))
        server = grpc.server(ThreadPoolExecutor(32))
        provider_pb2_grpc.add_ResourceProviderServicer_to_server(provider, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            self.wfile.write(f"{port}\n".encode())
            self.rfile.read()
        finally:
            provider.cancel_calls()
            server.stop(grace=None)


def main(path):
    with socketserver.ThreadingUnixStreamServer(path, Shim) as server:
        server.providers = Providers(Path(path).parent)
        server.serve_forever()


if __name__ == "__main__":
    main(sys.argv[1])
