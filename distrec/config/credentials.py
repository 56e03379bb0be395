"""A config is saved with its run and put into manifests, so it must hold no credentials."""

import re
from collections.abc import Mapping

_SECRET_NAME = re.compile(
    r"(secret|password|passwd|token|credentials|(secret|access|account|api|private|encryption|sas)[._-]?key)"
    r"([._-]id|\..*\.(net|com))?$",
    re.IGNORECASE,
)
_URL_WITH_PASSWORD = re.compile(r"://[^/\s:@]*:[^\s@]*@")


def refuse_password_in(text: str) -> str:
    if _URL_WITH_PASSWORD.search(text):
        raise ValueError("this URL holds a password, which would be saved. Give it through the environment")
    return text


def without_passwords(text: str) -> str:
    return _URL_WITH_PASSWORD.sub("://...@", text)


def refuse_credentials_in(settings: Mapping[str, object], remedy: str) -> None:
    """By their names. The message never repeats a value."""
    for name, value in settings.items():
        if _SECRET_NAME.search(name) or _URL_WITH_PASSWORD.search(str(value)):
            raise ValueError(f"{name} looks like a credential, and would be saved with the config. {remedy}")
