"""One short command on one node, over a plain SSH channel. It ends if we stop listening."""

import asyncio
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from runner.cluster.node import Node
from runner.concurrency import together
from runner.node.environment import AUTOMATIC_ACTIVATION
from runner.node.logformat import NO_RANK, STDERR, STDOUT, Frame
from runner.output import Output
from runner.remote.connections import BROKEN, Connections, Unreachable

# The command arrives on standard input, off the command line and past any login shell's quoting.
# Without a terminal sshd leaves a command running when the channel closes, so a watcher waits
# for the end of that input, and then ends the session's process group.
_RECEIVER = 'exec bash --norc -c \'IFS= read -r -d "" script && eval "$script"\''
_WATCHED = """\
exec 3<&0 4>&2 </dev/null 2>/dev/null
{{ trap '' TERM; read -r _ <&3; kill -TERM 0; sleep 3; kill -KILL 0; }} >/dev/null 4>&- &
watcher=$!
( exec 2>&4 3<&- 4>&-
{body}
)
status=$?; kill -KILL "$watcher"; wait "$watcher"; exit "$status"
"""


@dataclass(frozen=True)
class Result:
    node: Node
    exit_code: int
    """125 if the node could not be reached, and 124 if the time ran out; see `error`."""
    stdout_bytes: bytes = field(default=b"", repr=False)
    stderr_bytes: bytes = field(default=b"", repr=False)
    error: str | None = None

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


def script_for(command: str | Sequence[str], env: Mapping[str, str], activate: str | None) -> bytes:
    """A string is bash; a list is passed word for word."""
    exports = "".join(f"export {shlex.quote(f'{name}={value}')}\n" for name, value in env.items())
    words = ["eval", command] if isinstance(command, str) else ["exec", "--", *command]
    own = f"eval {shlex.quote(activate)} || exit\n" if activate else ""
    text = _WATCHED.format(body=AUTOMATIC_ACTIVATION + own + exports + shlex.join(words))
    return text.encode("utf-8", "surrogateescape") + b"\0"


async def run(
    connections: Connections,
    node: Node,
    script: bytes,
    output: Output | None,
    timeout: float | None,
) -> Result:
    """With `output`, the command's output goes there as it comes, and is not kept."""
    kept = {STDOUT: bytearray(), STDERR: bytearray()}
    async with connections.session(node, _RECEIVER) as session:

        async def pump(stream: int) -> None:
            reader = session.stdout if stream == STDOUT else session.stderr
            while data := await reader.read(1 << 20):
                if output:
                    await asyncio.to_thread(output.write, node.name, [Frame(stream, NO_RANK, data)])
                else:
                    kept[stream] += data

        error = None
        try:
            async with asyncio.timeout(timeout) as limit:
                session.stdin.write(script)
                await together([pump(STDOUT), pump(STDERR), session.wait_closed()])
            if (code := session.returncode) is None:
                raise EOFError
        except BROKEN:
            if not limit.expired():
                raise Unreachable("the connection was lost while the command ran") from None
            code, error = 124, f"it had not finished after {timeout:g} s"
    exit_code = code if code >= 0 else 128 - code
    return Result(node, exit_code, bytes(kept[STDOUT]), bytes(kept[STDERR]), error)
