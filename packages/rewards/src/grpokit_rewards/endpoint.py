"""Ask a chat model behind an OpenAI-style endpoint."""

import asyncio
import importlib.util
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from .messages import content
from .options import check_count, check_positive

if TYPE_CHECKING:
    from openai import AsyncOpenAI

USUAL_KEY = "OPENAI_API_KEY"
_NO_KEY = "no-api-key"  # The client insists on one, though a local server may not.
_PASSING = (408, 409, 429)  # with those from 500, the statuses that the client retries


@dataclass(frozen=True)
class Endpoint:
    """Its fields hold the name of the key's variable, and never the key."""

    base_url: str
    model: str
    api_key_env: str
    request: Mapping[str, Any]
    timeout: float
    max_retries: int
    max_concurrency: int

    def __post_init__(self) -> None:
        _check_url(self.base_url)
        check_positive("timeout", self.timeout)
        check_count("max_retries", self.max_retries, least=0)
        check_count("max_concurrency", self.max_concurrency)
        self._read_key()
        if importlib.util.find_spec("openai") is None:
            raise ImportError("A judge reward needs the openai package. Run `pip install openai`.")

    def __getstate__(self) -> dict[str, Any]:
        """Without the client, which holds the key."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    async def ask(self, question: str) -> str:
        """The reply, which is empty if the model refused or was cut off."""
        import openai

        body = {**self.request, "model": self.model, "messages": [{"role": "user", "content": question}]}
        try:
            async with self._slots:
                # As plain JSON, since the client's typed replies are not validated either.
                response = await self._client.post("/chat/completions", body=body, cast_to=object)
        except openai.APIStatusError as error:
            cause = f"status {error.status_code}, {error.body or error.message}"
            may_pass = error.status_code in _PASSING or error.status_code >= 500
        except (openai.APIError, ValueError) as error:  # The second is for a body that is not the JSON it claims to be.
            cause, may_pass = f"{error} {error.__cause__ or ''}", True
        else:
            match response:
                case {"choices": [{"message": dict(message)} as choice, *_]} if choice.get("finish_reason") != "error":
                    is_whole = choice.get("finish_reason") != "length"
                    return self._without_key(content(message)) if is_whole else ""
            cause, may_pass = f"its reply is no chat completion: {response}", True
        # Outside the handlers, so that the client's error is not chained: servers quote the key that they refuse.
        failure = f"The judge {self.model!r} at {self.base_url} failed: {self._without_key(cause).strip():.500}"
        if may_pass:
            raise ConnectionError(f"{failure}\nCheck the server and base_url, or lower max_concurrency.")
        raise ValueError(f"{failure}\nCheck base_url, the model's name, request and the key in {self.api_key_env}.")

    @cached_property
    def _client(self) -> "AsyncOpenAI":
        from openai import AsyncOpenAI

        return AsyncOpenAI(
            base_url=self.base_url, api_key=self._read_key(), timeout=self.timeout, max_retries=self.max_retries
        )

    @cached_property
    def _slots(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(self.max_concurrency)

    def _read_key(self) -> str:
        key = os.environ.get(self.api_key_env, "").strip()
        if not key and self.api_key_env != USUAL_KEY:  # The name is not shown, as it may be the key itself.
            raise ValueError("api_key_env names no environment variable that is set. Give the name, and not the key.")
        if not (key.isascii() and key.isprintable()):
            raise ValueError(f"The key in {self.api_key_env} has a character that no key has. Copy it again.")
        return key or _NO_KEY

    def _without_key(self, text: str) -> str:
        return text.replace(self._client.api_key, "[key]")


def _check_url(url: str) -> None:
    """The URL is not shown, as it may hold a secret."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(
            "The judge needs the URL of its endpoint, such as http://localhost:8000/v1. "
            "Pass base_url, or set OPENAI_BASE_URL."
        )
    if "@" in parts.netloc or parts.query:
        raise ValueError(
            "base_url has a login or a query, which logs would show. Put the key in api_key_env's variable."
        )
