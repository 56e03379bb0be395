"""What every section of the config has in common."""

import os
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    model_validator,
)
from pydantic_core import PydanticCustomError

from distrec.config.credentials import refuse_password_in
from distrec.errors import suggest


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Text = Annotated[str, StringConstraints(min_length=1)]
Location = Annotated[Text, BeforeValidator(_path_as_text), AfterValidator(refuse_password_in)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


class Section(BaseModel):
    """Immutable, and refuses an unknown key with the nearest valid one."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                hint = suggest(str(key), cls.model_fields)
                raise PydanticCustomError("unknown_key", "unknown key. {hint}", {"key": key, "hint": hint})
        return values
