"""How a solver's loop hands over its state, to be taken up again after a kill."""

from typing import Any


class Keeper:
    """This one keeps nothing."""

    def recall(self) -> Any:
        """The last state that an earlier run kept, or None."""
        return None

    def keep(self, state: Any) -> None:
        """Call it just before the product that `state`, a frozen dataclass, is waiting for."""
