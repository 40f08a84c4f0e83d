"""Twenty questions, each with a schema for its answer that leans on different keywords."""

from typing import Any

Schema = dict[str, Any]

TEXT, WHOLE, NUMBER, FLAG = ({"type": name} for name in ("string", "integer", "number", "boolean"))


def record(optional: tuple[str, ...] = (), **properties: Schema) -> Schema:
    required = [name for name in properties if name not in optional]
    closed = {"additionalProperties": False}
    return {"type": "object", "properties": properties, "required": required, **closed}


def many(items: Schema, **bounds: int) -> Schema:
    return {"type": "array", "items": items, **bounds}


def formatted(name: str) -> Schema:
    return TEXT | {"format": name}


_NODE = {"$ref": "#/$defs/node"}
QUESTIONS: dict[str, Schema] = {
    "Invent a person.": record(name=TEXT, age=WHOLE | {"minimum": 0, "maximum": 120}),
    "Is the sea salty?": record(answer=FLAG, reason=TEXT),
    "Name three fruits.": many(TEXT, minItems=3, maxItems=3),
    "List some planets.": record(planets=many(TEXT)),
    "How does 'I loved it' feel?": {"enum": ["positive", "negative", "mixed"]},
    "Rate a film.": record(title=TEXT, stars=NUMBER | {"minimum": 0, "maximum": 5}),
    "Give a phone number.": record(phone=TEXT | {"pattern": "^[0-9]{3}-[0-9]{4}$"}),
    "Plan a meeting.": record(day=formatted("date"), at=formatted("time"), topic=TEXT),
    "Make up an account.": record(id=formatted("uuid"), ip=formatted("ipv4")),
    "Give an address.": record(("floor",), street=TEXT, city=TEXT, floor=WHOLE),
    "Describe an order.": record(items=many(record(name=TEXT, count=WHOLE), maxItems=4), paid=FLAG),
    "Who is the king of Spain?": record(name={"type": ["string", "null"]}),
    "Give a map position.": many(False, minItems=2) | {"prefixItems": [NUMBER, NUMBER]},
    "Describe a shape.": {
        "oneOf": [
            record(kind={"const": "circle"}, radius=NUMBER),
            record(kind={"const": "square"}, side=NUMBER),
        ]
    },
    "Sketch a small tree.": _NODE
    | {"$defs": {"node": record(name=TEXT, children=many(_NODE, maxItems=2))}},
    "Count the legs of two animals.": {"type": "object", "additionalProperties": WHOLE},
    "Write a slogan.": record(slogan=TEXT | {"minLength": 10, "maxLength": 60}),
    "Pick a price.": record(cents=WHOLE | {"multipleOf": 5, "exclusiveMinimum": 0}),
    "Describe a book.": {
        "allOf": [
            {"type": "object", "properties": {"title": TEXT}, "required": ["title"]},
            {"properties": {"year": WHOLE}, "required": ["year"]},
        ]
    },
    "Say hello in Greek.": record(
        γλώσσα={"const": "ελληνικά"}, reply={"anyOf": [TEXT, many(TEXT)]}
    ),
}
