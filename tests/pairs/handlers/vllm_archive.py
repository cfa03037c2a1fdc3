"""It is installed as the program `vllm`, and runs in the archive's folder."""

import importlib
import os
import sys

import engine

sys.path.insert(0, os.getcwd())
work = importlib.import_module("work")


class Vllm(engine.Engine):
    def answer(self, asked):
        result = work.run(asked.get("prompt") or asked.get("input") or asked["query"])
        if self.path == "/v1/embeddings":
            self.reply({"data": [{"embedding": result}]})
        elif self.path == "/v1/rerank":
            self.reply(
                {"results": [{"index": at, "relevance_score": each} for at, each in enumerate(result)]}
            )
        elif asked.get("stream"):
            self.begin_stream()
            for text in result.partition(" "):
                self.event({"choices": [{"text": text}]})
            self.end_stream()
        else:
            self.reply({"choices": [{"text": result}]})


engine.main(Vllm)
