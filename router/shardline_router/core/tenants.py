"""Who a call is from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tenant:
    """The holder of one named API key. An open call keeps the settings that it arrived with, so
    state that outlasts a call goes by `name`."""

    name: str
    weight: float = 1.0  # its share of the tokens, relative to the other busy tenants'
    max_open_requests: int | None = None  # over all models
    # The most urgent priority that its requests get. The lowest goes first, so this is a minimum.
    priority_ceiling: int | None = None
    has_neighbours: bool = False  # whether the server must stay responsive for other tenants

    def allowed_priority(self, asked: int) -> int:
        return asked if self.priority_ceiling is None else max(asked, self.priority_ceiling)


# All callers of a server that has one key, or none.
DEFAULT_TENANT = Tenant("default")
