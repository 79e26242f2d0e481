"""Ranks tools for a query: by BM25, and where there are embeddings by a blend of both. It does no I/O."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise, starmap
from typing import Any
from unicodedata import normalize

import bm25s
import numpy as np
import Stemmer
from bm25s.stopwords import STOPWORDS_EN_PLUS
from numpy.typing import NDArray

from gateway.core.tool import ToolLike

Scores = NDArray[np.float32]
Positions = NDArray[np.intp]

_LOWER = "a-zÀ-ÖØ-öø-ɏ"
_UNSPACED = "\u3040-\u9fff"
_WORD = re.compile(rf"[A-Z]?[{_LOWER}]+|[A-Z]+(?![{_LOWER}])|[{_UNSPACED}]|[^\W\d_A-Z{_LOWER}{_UNSPACED}]+")
"""Splits names in any style. Chinese and Japanese have no blanks, so each character is a word."""
_ACCENT = re.compile("[\u0300-\u036f]")
_NUMBER = re.compile(r"\d+")
_STOPWORDS = frozenset(STOPWORDS_EN_PLUS)

# These were chosen on one half of the questions that docs/benchmarks.md describes.
_NAME_WEIGHT = 3
_LENGTH_NORMALISATION = 0.5
_PREFIX = 4
_SHARE_OF_WORDS = 0.3

_DEEPEST = 3
_LONGEST_TEXT = 1500


class ToolIndex:
    """Making one takes a while for thousands of tools, so do it in a thread."""

    def __init__(self, tools: Sequence[ToolLike]) -> None:
        self.names = [tool.name for tool in tools]
        self.texts = list(map(_text, tools))
        """What to embed, for each tool."""
        self._stemmer = Stemmer.Stemmer("english")
        documents = [
            # A number in a name tells tools apart. In a description it is mostly an example.
            self._terms(f"{tool.original_name} " * (_NAME_WEIGHT - 1) + text)
            + _NUMBER.findall(tool.original_name)
            or [tool.name]
            for tool, text in zip(tools, self.texts, strict=True)
        ]
        self._postings = _postings(documents) if documents else {}

    def positions(self, names: Collection[str]) -> Positions:
        return np.flatnonzero([name in names for name in self.names])

    def search(self, query: str, among: Positions, most: int, similarity: Scores | None = None) -> list[str]:
        """The names of the best of the tools at those positions, the very best first.

        `similarity` is that of the query's embedding to each tool's.
        """
        scores = np.zeros(len(self.names), np.float32)
        for term in dict.fromkeys(self._terms(query) + _NUMBER.findall(query)):
            if posting := self._postings.get(term):
                np.add.at(scores, *posting)
        if len(among) < len(scores):
            scores = scores[among]
        if similarity is not None and len(among):
            meaning = _standardised(similarity[among])
            scores = _SHARE_OF_WORDS * _standardised(scores) + (1 - _SHARE_OF_WORDS) * meaning
        return [self.names[position] for position in among[_highest(scores, most)].tolist()]

    def _terms(self, text: str) -> list[str]:
        """Stems, and their first letters, which join "config" and "configuration"."""
        text = normalize("NFC", _ACCENT.sub("", normalize("NFKD", text)))  # "météo" finds `get_meteo`.
        words = [word for word in map(str.lower, _WORD.findall(text)) if word not in _STOPWORDS]
        stems: list[str] = self._stemmer.stemWords(words)
        return stems + [f"{stem[:_PREFIX]}*" for stem in stems if len(stem) >= _PREFIX]


def unit_vector(values: Sequence[float]) -> Scores:
    vector = np.asarray(values, np.float32)
    return vector / (np.linalg.norm(vector) or np.float32(1))


def _postings(documents: list[list[str]]) -> dict[str, tuple[Positions, Scores]]:
    """For each term, the documents that have it, and what it adds to their BM25 scores."""
    bm25 = bm25s.BM25(b=_LENGTH_NORMALISATION)
    bm25.index(documents, create_empty_token=False, show_progress=False)
    positions, scores = bm25.scores["indices"].astype(np.intp), bm25.scores["data"]
    columns = list(starmap(slice, pairwise(bm25.scores["indptr"].tolist())))
    return {term: (positions[columns[n]], scores[columns[n]]) for term, n in bm25.vocab_dict.items()}


def _highest(scores: Scores, most: int) -> Positions:
    """Where the highest scores above zero are. Of equal ones, the earlier comes first."""
    [found] = (scores > 0).nonzero()
    scores = scores[found]
    if len(found) > most:
        [best] = (scores >= np.partition(scores, -most)[-most]).nonzero()
        found, scores = found[best], scores[best]
    return found[(-scores).argsort(kind="stable")[:most]]


def _standardised(scores: Scores) -> Scores:
    return np.asarray((scores - scores.mean()) / (scores.std() or 1), np.float32)


def _text(tool: ToolLike) -> str:
    definition = tool.definition
    parts = [" ".join(_WORD.findall(tool.original_name)) + ".", definition.get("description", "")]
    size = len(parts[1])
    for part in _parameters(definition.get("parameters"), _DEEPEST):
        if (size := size + len(part)) > _LONGEST_TEXT:
            break
        parts.append(part)
    return " ".join(parts)[:_LONGEST_TEXT]


def _parameters(schema: Any, depth: int) -> Iterator[str]:
    """The names, descriptions and allowed values in a schema."""
    if not isinstance(schema, dict) or depth < 0:
        return
    if isinstance(values := schema.get("enum"), list):
        yield from map(str, values)
    if isinstance(properties := schema.get("properties"), dict):
        for name, inner in properties.items():
            yield f"{name} {inner.get('description', '')}" if isinstance(inner, dict) else name
            yield from _parameters(inner, depth - 1)
    yield from _parameters(schema.get("items"), depth - 1)
