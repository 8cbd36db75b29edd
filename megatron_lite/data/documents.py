"""How a record becomes a document: its text, an article with its title, or a translation pair in a template."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from megatron_lite.data.fields import first_key, no_such_key, text_at
from megatron_lite.errors import UserError, suggest

DEFAULT_TEMPLATE = r"{source_language}: {source}\n{target_language}: {target}"

_PLACEHOLDERS = ("source", "target", "source_language", "target_language")
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_USUAL_PAIR_KEYS = (("source", "target"), ("src", "tgt"), ("src", "trg"), ("src", "ref"))


class Document(NamedTuple):
    text: str
    # The record's own texts, before any title or template was added.
    parts: tuple[str, ...]


@dataclass(frozen=True)
class PlainText:
    key: str = "text"

    def __call__(self, record: dict[str, Any]) -> Document:
        text = text_at(record, self.key)
        return Document(text, (text,))


@dataclass(frozen=True)
class Article:
    key: str = "text"

    def __call__(self, record: dict[str, Any]) -> Document:
        text = text_at(record, self.key)
        title = text_at(record, "title") if first_key(record, ["title"]) else ""
        return Document(f"{title}\n\n{text}" if title and not text.startswith(f"{title}\n") else text, (text,))


class Translation:
    def __init__(self, languages: str, template: str | None = None) -> None:
        # Codes may hold dashes or underscores themselves: en,pt-BR and eng_Latn-cat_Latn.
        codes = languages.split(next((mark for mark in ",-" if mark in languages), "_"))
        if len(codes) != 2 or not all(codes):
            raise UserError(f"'{languages}' is not a language pair. Write it like en-de, or en,pt-BR.")
        self._source, self._target = codes
        self._template = (template or DEFAULT_TEMPLATE).replace(r"\n", "\n").replace(r"\t", "\t")
        used = set(_PLACEHOLDER.findall(self._template))
        for name in sorted(used.difference(_PLACEHOLDERS)):
            raise UserError(f"the template has the unknown placeholder {{{name}}}. {suggest(name, _PLACEHOLDERS)}")
        if not used & {"source", "target"}:
            raise UserError(f"the template has neither {{source}} nor {{target}}. Write it like '{DEFAULT_TEMPLATE}'.")
        self._keys = [tuple(f"translation.{code}" for code in codes), tuple(codes), *_USUAL_PAIR_KEYS]

    def __call__(self, record: dict[str, Any]) -> Document:
        keys = next((keys for keys in self._keys if first_key(record, keys[:1])), None)
        if keys is None:
            wanted = f"texts under '{self._source}' and '{self._target}', or under 'source' and 'target'"
            raise no_such_key(record, wanted, "Check the language pair, or name a table's columns with --columns")
        parts = tuple(text_at(record, key) for key in keys)
        values = dict(zip(_PLACEHOLDERS, (*parts, self._source, self._target), strict=True))
        return Document(_PLACEHOLDER.sub(lambda match: values[match[1]], self._template), parts)
