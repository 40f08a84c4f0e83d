"""Seeded sums and products, each with three near misses."""

import random

import datasets


def make(**_: object) -> dict[str, datasets.Dataset]:
    rng, rows = random.Random(0), []
    for _ in range(60):
        a, b = rng.randint(2, 30), rng.randint(2, 12)
        word, right = rng.choice([("plus", a + b), ("times", a * b)])
        choices = [right + miss for miss in (0, *rng.sample([-3, -2, -1, 1, 2, 10], 3))]
        rng.shuffle(choices)
        question = {"question": f"{a} {word} {b}", "answer": choices.index(right)}
        rows.append(question | {"choices": list(map(str, choices))})
    return {"test": datasets.Dataset.from_list(rows)}
