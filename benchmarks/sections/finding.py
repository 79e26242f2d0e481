"""How often the search finds the right tool, on the Berkeley Function Calling Leaderboard's questions.

The data is that project's, from its package `bfcl-eval`. The ranking was tuned on the even questions, and
this measures the odd ones.
"""

import json
import subprocess
import sys
from types import SimpleNamespace
from zipfile import ZipFile

import numpy as np

from benchmarks.process import CACHE
from benchmarks.report import table
from gateway.core.tool import portable
from gateway.tools.index import ToolIndex, unit_vector
from gateway.turn.search import MOST_FOUND

BFCL = "2026.3.23"
SETS = ("live_multiple", "live_simple", "simple_python", "multiple")


def leaderboard():
    """The functions of all questions, pooled by name; and each question with the name of its answer."""
    wheel = CACHE / f"bfcl_eval-{BFCL}-py3-none-any.whl"
    if not wheel.exists():
        download = ["download", "--quiet", "--no-deps", "--dest", CACHE, f"bfcl-eval=={BFCL}"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    functions, questions = {}, []
    with ZipFile(wheel) as files:
        for name in SETS:
            asked, answers = (
                map(json.loads, files.read(f"bfcl_eval/data/{folder}BFCL_v4_{name}.json").splitlines())
                for folder in ("", "possible_answer/")
            )
            right = {answer["id"]: next(iter(answer["ground_truth"][0])) for answer in answers}
            for each in asked:
                for function in each["function"]:
                    functions.setdefault(function["name"], function)
                words = [message["content"] for message in each["question"][0] if message["role"] == "user"]
                questions.append((words[-1], right[each["id"]]))
    return functions, questions


async def run(rig):
    functions, questions = leaderboard()
    questions = questions[1::2]
    tools = [SimpleNamespace(name=portable(n), original_name=n, definition=f) for n, f in functions.items()]
    sizes = {tool.name: len(json.dumps(tool.definition)) for tool in tools}
    index, embed = ToolIndex(tools), _minilm()
    vectors = np.stack(list(map(embed, index.texts)))
    everything, rows = index.positions(sizes), []
    rankings = [
        ("words alone", lambda _: None, 91),
        ("with all-MiniLM-L6-v2", lambda words: vectors @ embed(words), 95),
    ]
    for label, similarity, target in rankings:
        finds = [index.search(words, everything, MOST_FOUND, similarity(words)) for words, _ in questions]
        first, five, ten = (
            100
            * np.mean(
                [portable(right) in found[:n] for found, (_, right) in zip(finds, questions, strict=True)]
            )
            for n in (1, 5, 10)
        )
        share = 100 * max(sum(map(sizes.get, found)) for found in finds) / sum(sizes.values())
        verdict = f"{'meets' if ten >= target else 'MISSES'} ≥ {target}"
        rows.append([label, f"{first:.1f}%", f"{five:.1f}%", f"{ten:.1f}% ({verdict})", f"{share:.1f}%"])
    heading = [
        "ranking",
        "right tool first",
        "in the first 5",
        "in the first 10",
        "most of the definitions shown",
    ]
    table(f"Tool search: {len(tools):,} tools, {len(questions)} questions", heading, rows)


def _minilm():
    """Needs onnxruntime, which no other section does."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    model, vocabulary = (
        hf_hub_download("Xenova/all-MiniLM-L6-v2", name, local_dir=CACHE / "minilm")
        for name in ("onnx/model.onnx", "tokenizer.json")
    )
    session, tokenizer = onnxruntime.InferenceSession(model), Tokenizer.from_file(vocabulary)
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)

    def embed(text):
        ids = np.array([tokenizer.encode(text).ids])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return unit_vector(session.run(None, inputs)[0][0].mean(axis=0))

    return embed
