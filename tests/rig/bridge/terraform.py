"""Running Terraform provider processes, and their schema."""

import json
import os
import subprocess
import threading

import grpc

from ..paths import CACHE, terraform_provider
from . import protocol
from .schema import Catalogue
from .values import pack

PROVIDER_ENV = {
    "TF_PLUGIN_MAGIC_COOKIE": "d602bf8f470bc67ca7faa0386276bbdd4330efaf76d1a219cb4d6991ca9872b2",
    "PLUGIN_PROTOCOL_VERSIONS": "5",
    "TF_LOG_SDK": "off",
    "TF_LOG_PROVIDER_AWS": "off",
    "AWS_EC2_METADATA_DISABLED": "true",
    "GOGC": "400",
    # The provider's own switch for replayed tests: its waiters then poll without pausing.
    "VCR_MODE": "REPLAY_ONLY",
    "VCR_PATH": os.devnull,
}


class BridgeError(Exception):
    pass


def checked(reply):
    if problems := protocol.errors(reply):
        raise BridgeError("\n".join(problems))
    return reply


class Terraform:
    def __init__(self, folder, env):
        self._process = subprocess.Popen(
            [terraform_provider()],
            env={**env, **PROVIDER_ENV, "HOME": str(folder), "TMPDIR": str(folder)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        address = self._process.stdout.readline().split("|")[3]
        options = [("grpc.max_receive_message_length", -1)]
        self._channel = grpc.insecure_channel(f"unix:{address}", options)

    def start(self, call, **fields):
        """Begin a call, and return its future."""
        request, reply = map(protocol.message, protocol.CALLS[call])
        method = self._channel.unary_unary(
            f"/tfplugin5.Provider/{call}", request.SerializeToString, reply.FromString
        )
        return method.future(request(**fields))

    def close(self):
        self._channel.close()
        self._process.kill()
        self._process.communicate()


def load_catalogue(folder):
    """Dumping the schema takes seconds, so it is kept on disk for each provider version."""
    cached = CACHE / f"{terraform_provider().name}.schema"
    if not cached.exists():
        terraform = Terraform(folder, {})
        try:
            schemas = checked(terraform.start("GetSchema").result())
        finally:
            terraform.close()
        CACHE.mkdir(parents=True, exist_ok=True)
        aside = cached.with_suffix(f".{os.getpid()}")
        aside.write_bytes(schemas.SerializeToString())
        aside.replace(cached)
    return Catalogue(protocol.message("Schemas").FromString(cached.read_bytes()))


class Providers:
    """One configured provider process for each set of credentials and settings, kept warm."""

    def __init__(self, folder):
        self.catalogue = load_catalogue(folder)
        self._folder = folder
        self._running = {}
        self._lock = threading.Lock()

    def get(self, env, config):
        key = json.dumps([env, config], sort_keys=True)
        with self._lock:
            if key not in self._running:
                terraform = Terraform(self._folder, env)
                try:
                    checked(
                        terraform.start("Configure", version="1.9.0", config=pack(config)).result()
                    )
                except BridgeError:
                    terraform.close()
                    raise
                self._running[key] = terraform
            return self._running[key]
