import unittest
from dataclasses import dataclass, field
from typing import Annotated, Literal

from trainer_sdk import ConfigError, Example
from trainer_sdk.config import parse, schema


@dataclass
class Window:
    size: int = 3

    def __post_init__(self):
        if self.size < 1:
            raise ConfigError("size", "it must be at least 1")


@dataclass
class Config:
    path: Annotated[str, "A file.", Example("a.txt")]
    rate: float = 0.5
    flip: bool = False
    limit: int | None = None
    edge: Literal["wrap", "zero"] | None = "wrap"
    sizes: list[int] = field(default_factory=lambda: [1])
    weights: dict[str, float] = field(default_factory=dict)
    window: Window = field(default_factory=Window)
    seen: int = field(default=0, init=False)


class ParseTest(unittest.TestCase):
    def refusal(self, table, cls=Config):
        with self.assertRaises(ConfigError) as caught:
            parse(cls, table)
        return caught.exception.key, str(caught.exception)

    def test_every_type_is_read(self):
        table = {"path": "a", "flip": True, "limit": 2, "edge": None, "weights": {"x": 1.5}}
        self.assertEqual(parse(Config, table), Config(**table))
        self.assertEqual(parse(Config, {"path": "a", "window": {"size": 5}}).window, Window(5))

    def test_an_integer_becomes_a_float(self):
        self.assertIs(type(parse(Config, {"path": "a", "rate": 1}).rate), float)

    def test_a_wrong_value_blames_its_key(self):
        for table, key in [
            ({"path": None}, "path"),
            ({"rate": True}, "rate"),
            ({"rate": "1"}, "rate"),
            ({"flip": 1}, "flip"),
            ({"limit": True}, "limit"),
            ({"limit": 1.0}, "limit"),
            ({"edge": "mirror"}, "edge"),
            ({"sizes": 1}, "sizes"),
            ({"sizes": [1, "2"]}, "sizes"),
            ({"weights": {"x": []}}, "weights.x"),
            ({"window": 3}, "window"),
            ({"window": {"size": 0}}, "window.size"),
            ({"window": {"sise": 1}}, "window.sise"),
            ({"seen": 1}, "seen"),
        ]:
            with self.subTest(table):
                self.assertEqual(self.refusal({"path": "a"} | table)[0], key)

    def test_unknown_and_missing_keys_are_in_the_hosts_words(self):
        self.assertEqual(
            self.refusal({"sise": 1}, Window),
            ("sise", "unknown field `sise`, expected one of `size`"),
        )
        self.assertEqual(
            self.refusal({"x": 1}, object), ("x", "unknown field `x`, there are no fields")
        )
        self.assertEqual(self.refusal({}), ("path", "missing field `path`"))


class SchemaTest(unittest.TestCase):
    def test_keys_are_described(self):
        described = schema(Config)
        keys = described["properties"]
        self.assertEqual(described["required"], ["path"])
        self.assertEqual(
            keys["path"], {"type": "string", "description": "A file.", "examples": ["a.txt"]}
        )
        self.assertEqual(keys["limit"], {"type": ["integer", "null"], "default": None})
        self.assertEqual(keys["edge"]["enum"], ["wrap", "zero", None])
        self.assertEqual(keys["sizes"]["default"], [1])
        self.assertEqual(keys["window"]["default"], {"size": 3})
        self.assertNotIn("seen", keys)

    def test_a_type_with_no_json_form_is_refused(self):
        @dataclass
        class Odd:
            names: set[str]

        with self.assertRaisesRegex(TypeError, r"cannot be of type set\[str\]"):
            schema(Odd)
