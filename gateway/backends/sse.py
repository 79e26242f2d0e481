"""Server-sent events, from bytes that may be split anywhere."""

from codecs import BOM_UTF8

_DATA = (b"data", BOM_UTF8 + b"data")


class EventParser:
    """Gives the data of each event. No backend needs its names, ids or retry times to be understood."""

    def __init__(self) -> None:
        self._unfinished: list[bytes] = []
        self._data: list[bytes] = []
        self._ended_with = b"\n"

    def feed(self, received: bytes) -> list[str]:
        """The events that these bytes complete. No bytes mean the end, which completes the last one."""
        whole_lines = received[-1:] == self._ended_with == b"\n"
        events, data = [], self._data
        for line in received.splitlines() if whole_lines else self._rejoined(received or b"\n\n"):
            if line:
                name, _, value = line.partition(b":")
                if name in _DATA:
                    data.append(value.removeprefix(b" "))
            elif data:
                events.append(b"\n".join(data).decode("utf-8", "replace"))
                data.clear()
        return events

    def _rejoined(self, received: bytes) -> list[bytes]:
        """The lines that end in these bytes, which may begin or end inside one."""
        lines = received.splitlines()
        if self._ended_with == b"\r" and received.startswith(b"\n"):  # One line end, cut in two.
            del lines[0]
        self._ended_with = received[-1:]
        rest = b"" if self._ended_with in (b"\n", b"\r") else lines.pop()
        if self._unfinished and lines:
            lines[0], self._unfinished = b"".join([*self._unfinished, lines[0]]), []
        if rest:
            self._unfinished.append(rest)
        return lines
