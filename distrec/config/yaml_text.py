"""Writing YAML in which text stays text, also for a reader of YAML 1.1, as Kubernetes is."""

import io
import re
from collections.abc import Iterable
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

_KEYWORDS = ("null", "true", "false", "y", "n", "yes", "no", "on", "off")


def is_plain_word(text: str) -> bool:
    """Whether it needs no quotes, wherever it stands."""
    return bool(re.fullmatch(r"[A-Za-z_/][\w./-]*", text)) and text.lower() not in _KEYWORDS


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> Any:
        is_block = "\n" in text and text.replace("\n", "").isprintable()
        style = None if is_plain_word(text) else "|" if is_block else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Representer.add_representer(str, _Representer.represent_text)


def as_yaml(documents: Iterable[dict[str, Any]]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer, yaml.default_flow_style, yaml.width = _Representer, False, 1 << 16
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump_all(documents, text)
    return text.getvalue()
