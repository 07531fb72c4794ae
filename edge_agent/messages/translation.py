"""Translates a message sentence by sentence, as messages are concatenated from several sources."""

import re
import tomllib
from functools import cache
from importlib.resources import files
from typing import Literal

Language = Literal["ru", "en"]

# A sentence is matched without its full stop, which some sources omit.
_SENTENCE_END_PATTERN = re.compile(r"((?<=\?) +|\.(?: +|\Z))")
_FIELD_PATTERN = re.compile(r"\{(\w+)\}")
_NESTED_FIELD = "message"
# Longer text is from the firmware or the request. Templates match in quadratic time, and recursively.
_MAX_SENTENCE_LENGTH = 400


class Catalogue:
    def __init__(self, translations: dict[str, str]) -> None:
        self._translations = translations
        templates = [source for source in translations if _FIELD_PATTERN.search(source)]
        # The template with the most literal text is the most specific one.
        templates.sort(key=lambda source: -len(_FIELD_PATTERN.sub("", source)))
        self._templates = [(_compile_template(source), translations[source]) for source in templates]

    def translate_sentence(self, sentence: str) -> str:
        if "{" not in sentence and (translation := self._translations.get(sentence)):
            return translation
        if not 0 < len(sentence) <= _MAX_SENTENCE_LENGTH:
            return sentence
        for pattern, translation in self._templates:
            if match := pattern.fullmatch(sentence):
                values = match.groupdict()
                if _NESTED_FIELD in values:
                    values[_NESTED_FIELD] = self.translate_sentence(values[_NESTED_FIELD])
                return translation.format_map(values)
        return sentence


def translate_message(text: str, language: Language) -> str:
    """Return the English `text` in `language`. A sentence that the catalogue lacks is unchanged."""
    if language == "en":
        return text
    parts = _SENTENCE_END_PATTERN.split(text)
    parts[::2] = map(_load_catalogue(language).translate_sentence, parts[::2])
    return "".join(parts)


def split_sentences(text: str) -> list[str]:
    return _SENTENCE_END_PATTERN.split(text)[::2]


def read_translations(language: Language) -> dict[str, str]:
    sections = tomllib.loads(files(__package__).joinpath(f"{language}.toml").read_text("utf-8"))
    return {source: target for section in sections.values() for source, target in section.items()}


@cache
def _load_catalogue(language: Language) -> Catalogue:
    return Catalogue(read_translations(language))


def _compile_template(template: str) -> re.Pattern[str]:
    parts = _FIELD_PATTERN.split(template)
    parts[::2] = map(re.escape, parts[::2])
    parts[1::2] = [f"(?P<{name}>.+?)" for name in parts[1::2]]
    return re.compile("".join(parts))
