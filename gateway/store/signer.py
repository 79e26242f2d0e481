"""What only a holder of `secret_key` can write into the ledger."""

import hmac

from pydantic import SecretStr


class Signer:
    """Without a key, signatures are empty, and fingerprints prove nothing."""

    def __init__(self, secret_key: SecretStr | None) -> None:
        self._key = secret_key.get_secret_value().encode() if secret_key else b""
        self._keyed = hmac.new(self._key, b"ledger ", "sha256")

    @property
    def has_key(self) -> bool:
        return bool(self._key)

    def sign(self, purpose: str, digest: str) -> str:
        return self._mac(purpose, digest.encode()).hex() if self._key else ""

    def fingerprint(self, body: bytes) -> int:
        """By this a store knows a record that is sent again, and `verify` one that no gateway wrote.

        A seal cannot tell that: it covers whatever it finds at the end of the ledger.
        """
        return int.from_bytes(self._mac("record", body)[:8], signed=True)

    def _mac(self, purpose: str, message: bytes) -> bytes:
        mac = self._keyed.copy()
        mac.update(b"%s %s" % (purpose.encode(), message))
        return mac.digest()
