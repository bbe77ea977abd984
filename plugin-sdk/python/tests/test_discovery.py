import unittest
from dataclasses import dataclass
from types import ModuleType

from trainer_sdk import Sampler, Transform
from trainer_sdk._guest import discovery


class InOrder(Sampler):
    def index(self, epoch, position):
        return position


def find(*classes):
    module = ModuleType("plugin")
    vars(module).update({cls.__name__: cls for cls in (Sampler, Transform, *classes)})
    return discovery.find(module, Sampler)


class DiscoveryTest(unittest.TestCase):
    def test_a_base_class_of_the_plugin_is_ignored(self):
        class Derived(InOrder):
            pass

        self.assertIs(find(InOrder, Derived), Derived)

    def test_a_class_that_cannot_work_is_refused(self):
        class Unfinished(Sampler):
            pass

        class Undecorated(InOrder):
            share: float = 1.0

        @dataclass
        class Clashing(InOrder):
            save: bool = True

        for classes, words in [
            ([], "one subclass of trainer_sdk.Sampler, and has none"),
            ([InOrder, Unfinished], "has InOrder and Unfinished"),
            ([Unfinished], "must define index"),
            ([Undecorated], "needs @dataclass"),
            ([Clashing], "`save` would hide a method"),
        ]:
            with self.subTest(words), self.assertRaisesRegex(TypeError, words):
                find(*classes)

    def test_a_transforms_method_gives_its_stage(self):
        class Mix(Transform):
            def map_batch(self, batch, key):
                return batch

        self.assertEqual(discovery.stage(Mix), "batch")
        with self.assertRaisesRegex(TypeError, "exactly one of"):
            discovery.stage(Transform)
