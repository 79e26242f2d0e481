"""The ranking, against the plainest way to get it."""

import random
from types import SimpleNamespace

import bm25s
import numpy as np
import pytest

from gateway.tools.index import ToolIndex

WORDS = ["ant", "bat", "cat", "dog", "elk", "fox", "gnu", "hen"]


@pytest.mark.parametrize("seed", range(30))
def test_the_best_are_the_head_of_a_full_stable_sort_of_bm25_scores(seed):
    chance = random.Random(seed)
    documents = [chance.choices(WORDS, k=chance.randint(1, 3)) for _ in range(chance.randint(1, 80))]
    tools = [
        SimpleNamespace(name=f"t{n}", original_name="", definition={"description": " ".join(words)})
        for n, words in enumerate(documents)
    ]
    permitted = [tool.name for tool in tools if seed % 2 or chance.random() < 0.5]
    query = chance.sample(WORDS, 2)

    plain = bm25s.BM25(b=0.5)
    plain.index(documents, show_progress=False)
    scores = dict(zip((tool.name for tool in tools), plain.get_scores(query), strict=True))
    expected = sorted(filter(scores.get, permitted), key=lambda name: -scores[name])[:10]

    index = ToolIndex(tools)
    assert index.search(" ".join(query), index.positions(permitted), 10) == expected


def test_meaning_finds_only_permitted_tools():
    index = ToolIndex([SimpleNamespace(name=word, original_name=word, definition={}) for word in WORDS])
    similarity = np.arange(len(WORDS), dtype=np.float32)
    assert index.search("animal", index.positions({"ant", "cat", "elk"}), 1, similarity) == ["elk"]


@pytest.mark.parametrize("query", ["la météo", "METEO", "me\u0301te\u0301o", "Größe", "날씨"])
def test_an_accent_does_not_split_a_word(query):
    descriptions = {"other": "Créé à l'été. Grüne Öse.", "get_meteo": "Größe 날씨"}
    index = ToolIndex(
        [
            SimpleNamespace(name=name, original_name=name, definition={"description": text})
            for name, text in descriptions.items()
        ]
    )
    assert index.search(query, index.positions(descriptions), 10) == ["get_meteo"]


def test_nothing_is_found_once_every_source_is_down():
    index = ToolIndex([])
    assert index.search("cat", index.positions({"cat"}), 10, np.zeros(0, np.float32)) == []
