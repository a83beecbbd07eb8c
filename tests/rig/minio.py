"""A real MinIO on loopback. Unlike moto, it checks signatures and checksums."""

import shutil
import tempfile
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import boto3
from botocore.config import Config

from .addresses import Network
from .kept import Kept
from .paths import caller_path
from .waiting import wait_for

ACCESS_KEY, SECRET_KEY = "fake-access-key", "fake-secret-key"


class MinIO:
    region = "us-west-2"

    def __init__(self):
        binary = shutil.which("minio", path=caller_path())
        assert binary, "minio is missing: run `scripts/setup-programs.sh --tests`"
        self._folder = Path(tempfile.mkdtemp(prefix="rig-minio-"))
        self._network = Network()
        self._address = f"127.{self._network.number}.0.1:{self._network.port}"
        self.url = f"http://{self._address}"
        settings = {
            "HOME": self._folder,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_SITE_REGION": self.region,
        }
        env = ["/usr/bin/env", *(f"{name}={value}" for name, value in settings.items())]
        server = [binary, "server", "--address", self._address, self._folder / "data"]
        log = self._folder / "log"
        self._kept = Kept(env + server, log)
        try:
            wait_for(self._is_ready, "MinIO")
        except TimeoutError:
            said = log.read_text()
            self.close()
            raise RuntimeError(f"MinIO did not start:\n{said}") from None

    def _is_ready(self):
        with suppress(OSError), closing(HTTPConnection(self._address, timeout=5)) as connection:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        return False

    def client(self, service, secret=SECRET_KEY):
        return boto3.client(
            service,
            self.region,
            endpoint_url=self.url,
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=secret,
            config=Config(proxies={}),
        )

    def role_keys(self):
        """Temporary keys, with the fields that instance metadata gives them."""
        keys = self.client("sts").assume_role(
            RoleArn="arn:aws:iam::123456789012:role/node", RoleSessionName="node"
        )["Credentials"]
        return {
            "AccessKeyId": keys["AccessKeyId"],
            "SecretAccessKey": keys["SecretAccessKey"],
            "Token": keys["SessionToken"],
        }

    def close(self):
        self._kept.kill()
        self._network.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
