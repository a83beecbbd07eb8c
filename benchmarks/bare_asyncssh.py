"""The least that a launch on a local stack could cost: `bare_asyncssh.py KEY PORT=HOST_KEY...`."""

import asyncio
import sys

import asyncssh


async def run_true(server: str) -> None:
    port, _, host_key = server.partition("=")
    trusted = ([asyncssh.import_public_key(host_key)], [], [])
    async with asyncssh.connect(
        "127.0.0.1", int(port), client_keys=[sys.argv[1]], known_hosts=trusted, config=None
    ) as connection:
        await connection.run("true", check=True)


async def main() -> None:
    await asyncio.gather(*map(run_true, sys.argv[2:]))


if __name__ == "__main__":
    asyncio.run(main())
