"""Have a language model label bank customers' questions, and compare that with the true labels.

Usage: python examples/label_by_service.py BANKING77_CSV ADDRESS MODEL [ROWS]

ADDRESS is any that speaks OpenAI's protocol, such as http://127.0.0.1:8080/v1. The key comes from
OPENAI_API_KEY, which may hold any text if the server asks for none.
"""

import csv
import json
import sys

from openai import AsyncOpenAI

import tensorprep as tp


@tp.step(concurrency=4, rate="600/min")
class Intent:
    """Asks which of the `intents` a question has. The model can give no other answer."""

    def __init__(self, address: str, model: str, intents: list[str]) -> None:
        key = tp.secret("OPENAI_API_KEY")
        self.client = AsyncOpenAI(base_url=address, api_key=key, max_retries=0)
        self.model, self.intents = model, intents

    async def __call__(self, text: str) -> str:
        task = f"Which of these is the customer's question about? {', '.join(self.intents)}"
        schema = {
            "type": "object",
            "properties": {"intent": {"type": "string", "enum": self.intents}},
            "required": ["intent"],
            "additionalProperties": False,
        }
        reply = await self.client.chat.completions.create(
            model=self.model,
            messages=[{"role": "system", "content": task}, {"role": "user", "content": text}],
            response_format={
                "type": "json_schema",
                "json_schema": {"name": "intent", "schema": schema, "strict": True},
            },
        )
        if not (answer := reply.choices[0].message.content):
            raise tp.Reject("the model has refused it")
        return str(json.loads(answer)["intent"])


def pipeline(file: str, address: str, model: str) -> tp.Pipeline:
    with open(file, encoding="utf-8", newline="") as lines:
        intents = sorted({row["category"] for row in csv.DictReader(lines)})
    intent = {"use": Intent, "address": address, "model": model, "intents": intents}
    source = {"path": file, "text": "text", "label": "category"}
    return tp.Pipeline(source=source, steps={"load": {}, "intent": intent})


if __name__ == "__main__":
    file, address, model, *rows = sys.argv[1:]
    data = tp.run(pipeline(file, address, model), limit=int(rows[0]) if rows else None)
    truth = [data.classes[label] for label in data.labels]
    right = sum(given == true for given, true in zip(data["intent"], truth, strict=True))
    print(f"The model has labelled {right:,} of {len(data):,} questions rightly.")
