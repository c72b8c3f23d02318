"""One node of the desk and the bank. docs/deployment.md has the commands that run several.

    unknot serve examples/support_desk/node.py:setup --spread

The model is a script, unless DESK_MODEL names a real one, such as openai:gpt-5-mini.
"""

import os

import domains
import pydantic_ai
from pydantic_ai.models import infer_model
from script import scripted_model

from unknot import Federation


async def setup(federation: Federation) -> None:
    pydantic_ai.BANNER_ENABLED = False  # with its banner, it looks online for a newer version
    model = infer_model(os.environ.get("DESK_MODEL") or scripted_model(word_seconds=0.15))
    await domains.setup(federation, model, approval_seconds=86_400)
