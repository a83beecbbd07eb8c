"""How the library says what it is doing."""

import logging

_log = logging.getLogger("muster")


class Progress:
    """Reports to the `muster` logger. Subclass it to show progress your own way."""

    def waiting(self, text: str | None) -> None:
        """What is being waited for now, in place of the last; None when the wait is over."""
        if text:
            _log.debug(text)

    def note(self, text: str) -> None:
        _log.info(text)

    def warn(self, text: str) -> None:
        _log.warning(text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def sized(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def named(names: list[str], most: int = 6) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
