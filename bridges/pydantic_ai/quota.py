"""A pydantic-ai model whose every request is reserved from a quota."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, Final

from pydantic_ai import RunContext
from pydantic_ai._token_estimate import estimate_context_tokens, estimate_text_tokens
from pydantic_ai.exceptions import ModelAPIError, ModelRateLimitError
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import (
    KnownModelName,
    Model,
    ModelRequestContext,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from unknot.actors.api.context import spend
from unknot.actors.api.quota import Grant, Quota, reservation
from unknot.actors.api.refs import ref_from_turn

_OUTPUT_TOKENS: Final = 1024
"""The estimate of a reply, if the settings give no `max_tokens`."""
_PAUSE_SECONDS: Final = 5.0
"""How long the quota pauses after a 429 with no `Retry-After`."""


class QuotaModel(WrapperModel):
    """A model that waits for a quota before each request, and then settles and `spend`s its tokens.

        agent = pydantic_ai.Agent(QuotaModel("openai:gpt-5", "llm/provider", tenant="acme"))

    It fills in whichever of the limits `requests`, `tokens`, `input_tokens` and `output_tokens` the
    quota has. A 429 pauses the quota, and is raised.

    Args:
        model: The model, or its name.
        quota: A ref to a `Quota`. An agent that runs only in actors may give its address.
        tenant: Who the requests are for, or a function that says so at each request.
    """

    def __init__(
        self,
        model: Model | KnownModelName | str,
        quota: Quota | str,
        *,
        tenant: str | Callable[[], str] = "",
    ) -> None:
        super().__init__(model)
        self._quota, self._tenant = quota, tenant

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        async with self._reserved(messages, model_settings, model_request_parameters) as grant:
            response = await super().request(messages, model_settings, model_request_parameters)
            await _account_for(response, grant)
            return response

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        request = messages, model_settings, model_request_parameters
        async with self._reserved(*request) as grant:
            async with super().request_stream(*request, run_context) as stream:
                yield stream
            await _account_for(stream.get(), grant)

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ModelResponse:
        it = request_context
        async with self._reserved(
            it.messages, it.model_settings, it.model_request_parameters
        ) as grant:
            response = await super().compact_messages(it, instructions=instructions)
            await _account_for(response, grant)
            return response

    @asynccontextmanager
    async def _reserved(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> AsyncIterator[Grant]:
        quota, tenant = self._quota, self._tenant
        read = estimate_context_tokens(messages, model_request_parameters=parameters)
        if not any(isinstance(each, ModelResponse) for each in messages):  # or its usage has them
            for tool in (*parameters.function_tools, *parameters.output_tools):
                read += estimate_text_tokens(f"{tool.description}{tool.parameters_json_schema}")
        written = {**(self.settings or {}), **(settings or {})}.get("max_tokens")
        async with reservation(
            ref_from_turn(quota) if isinstance(quota, str) else quota,
            tenant() if callable(tenant) else tenant,
            _amounts(read, written if isinstance(written, int) else _OUTPUT_TOKENS),
            is_strict=False,
        ) as grant:
            try:
                yield grant
            except ModelAPIError as error:
                if isinstance(error, ModelRateLimitError) or vars(error).get("status_code") == 429:
                    grant.back_off(error.retry_after or _PAUSE_SECONDS)
                raise


async def _account_for(response: ModelResponse, grant: Grant) -> None:
    """A reply that was cut short, or came with no usage, leaves the estimate standing."""
    usage = response.usage
    used = _amounts(usage.input_tokens, usage.output_tokens)
    is_known = usage.total_tokens and response.state in ("complete", "suspended")
    counted = {name: amount for name, amount in grant.amounts.items() if name in used}
    grant.settle(**{it: used[it] if is_known else max(used[it], counted[it]) for it in counted})
    await spend(usage.total_tokens)


def _amounts(read: int, written: int) -> dict[str, float]:
    return {"tokens": read + written, "input_tokens": read, "output_tokens": written}
