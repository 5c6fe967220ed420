"""Keep tokens and passwords out of settings that are stored, printed or sent to a tracker."""

import re
from typing import Any

_NAMES = ("hub_token", "token", "use_auth_token", "api_key", "password", "authorization")
_LOGIN = re.compile(r"(?<=://)[^/\s]+@")


def without_secrets(value: object) -> Any:
    """A copy in which each secret is None and no URL has a login, at any depth of dicts and lists."""
    if isinstance(value, str) and _LOGIN.search(value):
        return _LOGIN.sub("", value)
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if isinstance(value, dict):
        return {name: None if _is_secret(name, item) else without_secrets(item) for name, item in value.items()}
    return value


def _is_secret(name: object, value: object) -> bool:
    """`token=True` is none: it asks for the stored login."""
    return str(name).lower() in _NAMES and isinstance(value, str)
