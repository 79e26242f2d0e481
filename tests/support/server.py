"""What the real servers of the stores have in common."""


class Server:
    """A subclass has `start` and `kill`, and its `__enter__` sets `_cleanup`."""

    def __exit__(self, *_):
        self._cleanup.close()

    def restart(self):
        self.kill()
        self.start()
