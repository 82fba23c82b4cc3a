"""Where in some texts the words and phrases of a search occur, by the same rules as the search."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache

from rollstore.query.search import UNSPACED, words_and_phrases

_LETTER = rf"[^\W_{UNSPACED}]"
_STRETCH = re.compile(r".{1,1000000}\S*", re.DOTALL)  # A huge text is split into words a stretch at a time.
_WORDS_AT_ONCE = 64


@cache
def _mark() -> str:
    """Accents and vowel signs, which belong to a word although Python does not count them as letters."""
    marks = "".join(sign for sign in map(chr, range(0x10000)) if unicodedata.category(sign).startswith("M"))
    return f"[{re.sub(f'[{UNSPACED}]', '', marks)}]"


def _words_in(texts: Iterable[str]) -> list[str]:
    word, found = re.compile(f"[{UNSPACED}]|{_LETTER}+(?:{_mark()}+{_LETTER}*)*"), set[str]()
    for text in texts:
        for stretch in _STRETCH.finditer(text):
            found.update(word.findall(" ".join(set(stretch[0].split()))))
    return sorted(found)


def _forms(words: str, texts: Iterable[str]) -> list[str]:
    """The words of the texts that the index takes for one of `words`."""
    from rollstore.storage.text_index import terms  # LanceDB takes two seconds to load

    wanted, known = terms(" ".join(_words_in([words]))), _words_in(texts)
    batches = (known[start : start + _WORDS_AT_ONCE] for start in range(0, len(known), _WORDS_AT_ONCE))
    return [word for batch in batches if wanted & terms(" ".join(batch)) for word in batch if wanted & terms(word)]


def pattern(query: str, texts: Iterable[str]) -> re.Pattern[str]:
    """It finds the matches in these texts, and may miss some in others."""
    words, phrases = words_and_phrases(query)
    spaced = (r"\s+".join(map(re.escape, phrase.split())) for phrase in sorted(phrases, key=len, reverse=True))
    choices = [f"(?i:{phrase})" for phrase in spaced]
    forms = _forms(words, texts) if words else []
    signs = {form for form in forms if re.fullmatch(f"[{UNSPACED}]", form)}
    if signs:
        choices.append(f"[{''.join(signs)}]+")
    # The look back follows each word, since a pattern that begins with plain letters is far quicker.
    inner = f"{_LETTER}|{_mark()}"
    choices += [f"{form}(?<!(?:{inner}){form})(?!{inner})" for form in forms if form not in signs]
    return re.compile("|".join(choices) or "(?!)")
