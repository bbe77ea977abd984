import tempfile
import unittest
from pathlib import Path

from plugin import Points
from trainer_sdk import Role, testing


class PointsTest(unittest.TestCase):
    def open(self, text: str, role: Role = testing.TRAINING) -> Points:
        path = Path(self.enterContext(tempfile.TemporaryDirectory()), "points.txt")
        path.write_text(text)
        points = Points(path=str(path))
        testing.open_dataset(points, role)
        return points

    def test_each_line_is_a_sample(self) -> None:
        points = self.open("3 4 outside\n\n0.5 -0.25 inside\n")
        self.assertEqual(points.describe().field("target").classes, ["inside", "outside"])
        self.assertEqual(points.get(1)["input"].tolist(), [0.5, -0.25])
        self.assertEqual(points.get(1)["target"].item(), 0)
        self.assertTrue(points.name(1).endswith("points.txt:3"))

    def test_another_set_has_the_training_classes(self) -> None:
        training = self.open("0 0 inside\n3 4 outside\n").describe()
        points = self.open("5 5 outside\n", testing.evaluation(training))
        self.assertEqual(points.get(0)["target"].item(), 1)

    def test_a_bad_line_is_named(self) -> None:
        with self.assertRaisesRegex(ValueError, r"points\.txt:2"):
            self.open("0 0 inside\n1 one outside\n")
