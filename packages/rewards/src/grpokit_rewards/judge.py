"""A reward from a chat model that marks each completion."""

import logging
import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from string import Formatter
from typing import Any

from .endpoint import USUAL_KEY, Endpoint
from .messages import Completion, prompt_text, without_reasoning
from .options import check_positive
from .waiting import gather_async

logger = logging.getLogger("grpokit.rewards")

_INSTRUCTION = '\n\nEnd your reply with a line "Score: N", where N is a number from 0 (worst) to {:g} (best).'
_NUMBER = r"(\d+(?:\.\d+)?)"
# At the very end, so that a score which the judge quotes from the completion on its way does not count.
_VERDICT = re.compile(rf"(?:\A|\bscore ?[:=]\s*){_NUMBER}(?: ?(?:/|out of) ?{_NUMBER})?\.?\Z", re.IGNORECASE)


def get_judge_reward(
    model: str,
    template: str,
    *,
    base_url: str | None = None,
    api_key_env: str = USUAL_KEY,
    max_score: float = 10,
    request: Mapping[str, Any] | None = None,
    max_concurrency: int = 16,
    timeout: float = 120.0,
    max_retries: int = 5,
) -> Callable[..., Awaitable[list[float | None]]]:
    """A reward from 0 to 1 by a model behind an OpenAI-style endpoint; None where its verdict cannot be read.

    A failure that outlasts the retries raises a ConnectionError, and a refused request a ValueError.

    Args:
        model: Its name at the endpoint.
        template: What to ask, with `{completion}`, and if needed `{prompt}` or any `{column}` of the dataset. A line is
            added that asks for "Score: N".
        base_url: Default: the variable `OPENAI_BASE_URL`. There is no default host.
        api_key_env: The name of the environment variable that holds the key.
        max_score: The top of the judge's scale.
        request: More fields for each request's body, such as `temperature`.
        max_concurrency: Requests in flight from this process, over all calls.
        timeout: Seconds to wait for the server, on each attempt.
        max_retries: For each request, with backoff.
    """
    check_positive("max_score", max_score)
    columns = _fields(template) - {"prompt", "completion"}
    url = base_url or os.environ.get("OPENAI_BASE_URL", "")
    endpoint = Endpoint(url, model, api_key_env, dict(request or {}), timeout, max_retries, max_concurrency)
    return _Judge(endpoint, template, columns, max_score)


@dataclass(eq=False)
class _Judge:
    endpoint: Endpoint
    template: str
    columns: set[str]
    max_score: float
    has_warned: bool = False
    __name__ = "judge_reward"

    async def __call__(
        self,
        prompts: Sequence[Completion],
        completions: Sequence[Completion],
        *,
        raw_prompts: Sequence[str] | None = None,
        raw_completions: Sequence[str] | None = None,
        log_metric: Callable[[str, float], None] | None = None,
        **kwargs: Any,
    ) -> list[float | None]:
        if missing := self.columns - set(kwargs):
            raise ValueError(
                f"The judge's template has {{{min(missing)}}}, which is not a column of the dataset. "
                f"Available: {', '.join(['prompt', 'completion', *kwargs])}."
            )
        texts = without_reasoning(completions, raw_prompts, raw_completions)
        questions = []
        for row, (prompt, text) in enumerate(zip(prompts, texts, strict=True)):
            cells = {name: kwargs[name][row] for name in self.columns}
            questions.append(self.template.format(prompt=prompt_text(prompt), completion=text, **cells))
        instruction = _INSTRUCTION.format(self.max_score)
        replies = await gather_async([self.endpoint.ask(question + instruction) for question in questions])
        scores = [self._read(reply) for reply in replies]
        if log_metric is not None and scores:
            log_metric("judge/unreadable", scores.count(None) / len(scores))
        return scores

    def _read(self, reply: str) -> float | None:
        verdict = _VERDICT.search(re.sub(r'[*_`"]', "", reply).strip())
        if verdict and float(verdict[1]) <= self.max_score == float(verdict[2] or self.max_score):
            return float(verdict[1]) / self.max_score
        if not self.has_warned:
            self.has_warned = True
            logger.warning(
                'A completion gets None, as the judge did not end with "Score: N", from 0 to %g. %s '
                "This warning comes once.",
                self.max_score,
                f"It ended: {reply[-80:]!r}." if reply else "Its reply was empty or cut off.",
            )
        return None


def _fields(template: str) -> set[str]:
    fix = "Write {completion}, {prompt} or a {column}, and double any other brace."
    try:
        names = {name for _, name, _, _ in Formatter().parse(template) if name is not None}
    except ValueError as error:
        raise ValueError(f"The judge's template is not valid: {error}. {fix}") from None
    if odd := [name for name in names if not name.isidentifier()]:
        raise ValueError(f"The judge's template has the field {{{min(odd)}}}. {fix}")
    if "completion" not in names:
        raise ValueError(f"The judge's template lacks {{completion}}, so the judge would not see it. {fix}")
    return names
