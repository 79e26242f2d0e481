"""Encrypted documents in the store."""

import os
from typing import TypeVar

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from pydantic import SecretStr

from gateway.core.json import encode
from gateway.store.base import ANY, Change, Documents

T = TypeVar("T")

_NONCE = 12


class Vault:
    """A document opens only under the key, the owner, the name and the `purpose` that it was written with."""

    def __init__(self, store: Documents, secret_key: SecretStr, purpose: object) -> None:
        derivation = HKDF(SHA256(), length=32, salt=None, info=b"gateway connections")
        self._cipher = AESGCM(derivation.derive(secret_key.get_secret_value().encode()))
        self._store = store
        self._purpose = purpose

    async def read(self, owner: str, key: str, shape: type[T]) -> tuple[T | None, str | None]:
        """The value, if there is one that opens, and the version of whatever is there."""
        [document] = await self._store.read(owner, [key])
        if document is None:
            return None, None
        nonce, sealed = document.value[:_NONCE], document.value[_NONCE:]
        try:
            plain = self._cipher.decrypt(nonce, sealed, self._associated(owner, key))
        except InvalidTag:
            return None, document.version
        return msgspec.msgpack.decode(plain, type=shape), document.version

    async def write(
        self, owner: str, key: str, value: object, keep: float, expect: str | None = ANY
    ) -> str | None:
        """The new version, or None if the document is not at the expected one."""
        nonce = os.urandom(_NONCE)
        sealed = self._cipher.encrypt(nonce, msgspec.msgpack.encode(value), self._associated(owner, key))
        return await self._store.commit(owner, [Change(key, nonce + sealed, keep, expect)])

    async def delete(self, owner: str, key: str, expect: str | None = ANY) -> bool:
        return await self._store.commit(owner, [Change(key, None, expect=expect)]) is not None

    def _associated(self, owner: str, key: str) -> bytes:
        return encode([owner, key, self._purpose])
