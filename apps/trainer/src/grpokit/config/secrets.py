"""Keep tokens and passwords out of settings that are stored, printed or sent to a tracker."""

import re
from typing import Any

_NAMES = ("hub_token", "token", "use_auth_token", "api_key", "password", "authorization")
_LOGIN = re.compile(r"(?<=://)[^/@\s]+@")


def without_secrets(value: Any) -> Any:
    """A copy in which each secret is None, at any depth of dicts."""
    if isinstance(value, str):
        return _LOGIN.sub("", value) if _LOGIN.search(value) else value
    if type(value) is not dict:
        return value
    return {
        name: None if str(name).lower() in _NAMES and isinstance(item, str) else without_secrets(item)
        for name, item in value.items()
    }
