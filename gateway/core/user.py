"""Who is calling."""

from typing import Any

from msgspec import Struct


class User(Struct, frozen=True):
    """A person or a service, as their credential says."""

    id: str
    roles: tuple[str, ...] = ()
    claims: dict[str, Any] = {}


class Caller(Struct, frozen=True):
    """A user, with what else their credential and its trusted headers say about this request."""

    user: User
    credential: str = ""
    """Names the key or issuer that vouched for the user. It is stored, so it is never the secret itself."""
    conversation: str = ""
    """The value of a front end's conversation header."""
    end_user: str = ""
    """A digest of the body's `user` field or its like. It keeps conversations apart, and gives no right."""
    side_task: bool = False
    """A front end's own request, such as a title. It gets no tools and answers no question."""
    answers_on_last_line: bool = False
    key_roles: tuple[str, ...] = ()
    """All the roles that their key had at the time, so that a role which it gains later can be told apart."""
    roles_as_of: float | None = None
    """When an issuer or a front end stated the roles. None if they come from the config."""

    @property
    def identity(self) -> tuple[str, str]:
        """The same for each request of one user by one way in."""
        return self.user.id, self.credential
