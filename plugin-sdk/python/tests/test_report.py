import unittest
from pathlib import Path

from trainer_sdk import ConfigError, Tensor
from trainer_sdk._guest import report


def descend(depth):
    return descend(depth - 1) if depth else Tensor.int64("x")


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


class ReportTest(unittest.TestCase):
    def test_an_exception_becomes_a_message(self):
        for error, expected in [
            (ValueError("no"), "ValueError: no"),
            (SystemExit(), "SystemExit"),
            (Unprintable(), "Unprintable"),
            (ConfigError("key", "no"), "no"),
        ]:
            self.assertEqual(report.message(error), expected)

    def test_a_trace_has_the_authors_frames_innermost_first(self):
        # The project holds the SDK, as a real one does.
        sources = report.Sources(str(Path(__file__).parents[1]), [])
        sources.keep_imported()
        try:
            descend(50)
        except ValueError as error:
            inner, outer = sources.trace(error)
        self.assertRegex(inner, r"^descend \(tests/test_report\.py:9\): return descend\(depth")
        self.assertRegex(outer, r"^ReportTest\.test_a_trace\w+ \(.*\): descend\(50\)$")
