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
