"""Writes chats.jsonl: questions about Python's standard library, answered by its docstrings."""

import importlib
import inspect
import json
from pathlib import Path

MODULES = (
    *("ast", "base64", "calendar", "cmath", "codecs", "functools", "heapq", "inspect", "itertools"),
    *(
        "locale",
        "logging",
        "math",
        "operator",
        "os",
        "platform",
        "random",
        "re",
        "shutil",
        "signal",
    ),
    *("socket", "statistics", "sys", "tempfile", "threading", "time", "traceback"),
)

questions = {}  # by answer, so that no answer is in two splits
for module in MODULES:
    for name, function in inspect.getmembers(importlib.import_module(module), inspect.isroutine):
        answer = " ".join((inspect.getdoc(function) or "").partition("\n\n")[0].split())
        if not name.startswith("_") and 20 < len(answer) < 200 and "->" not in answer:
            questions[answer] = f"What does {module}.{name} do in Python?"

with Path("chats.jsonl").open("w", encoding="utf-8") as file:
    for answer, question in questions.items():
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        print(json.dumps({"messages": turns}), file=file)
