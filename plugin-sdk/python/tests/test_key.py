import unittest

from trainer_sdk import Key


class KeyTest(unittest.TestCase):
    """The expected numbers are those of core/src/random.rs."""

    def test_derived_keys_match_the_rust_sdk(self):
        self.assertEqual(Key(7).at(3), Key(11129411064167684480))
        self.assertEqual(Key(7).named("épo"), Key(18279281787245700333))
        self.assertEqual(Key(2**64 - 1).at(2**64 - 1), Key(11923130667873509210))

    def test_random_numbers_match_the_rust_sdk(self):
        random = Key(7).stream()
        self.assertEqual(random.bits(), 236966933211079599)
        self.assertEqual(random.uniform(), 0.09611189365386963)
        self.assertAlmostEqual(random.normal(), 1.6638949, places=5)
        self.assertEqual(Key(7).stream().below(1000), 12)

    def test_shuffle_matches_the_rust_sdk(self):
        items = list(range(6))
        Key(7).stream().shuffle(items)
        self.assertEqual(items, [2, 4, 1, 3, 5, 0])
