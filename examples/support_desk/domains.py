"""The domains that hold the actors. The web layer only calls them, as a client named `web`."""

from bank import Account
from conversation import Conversation
from pydantic_ai.models import Model

from unknot import Federation


async def setup(federation: Federation, model: Model, approval_seconds: float) -> None:
    # In real life the bank would have a process and a store of its own, with the same code.
    bank = await federation.domain("bank", allow=["desk"])
    desk = await federation.domain("desk", allow=["bank", "web"])
    await bank.host(Account, "account")
    await desk.host(lambda: Conversation(model, approval_seconds), "chat", idle=600)
