"""The exports, called natively through bindings that componentize-py generates."""

import random
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import trainer_sdk as sdk


def setUpModule():
    global Err, begin_sample, exports, wit
    if not shutil.which("componentize-py"):
        raise unittest.SkipTest("componentize-py is not on the PATH")
    folder = unittest.enterModuleContext(tempfile.TemporaryDirectory())
    contract = Path(__file__).parents[3] / "wit"
    command = ["componentize-py", "-q", "-d", contract, "-w", "all-kinds", "bindings", folder]
    subprocess.run(command, check=True)
    unittest.enterModuleContext(mock.patch.object(sys, "path", [folder, *sys.path]))

    from componentize_py_types import Err
    from wit_world.imports import types as wit

    from trainer_sdk._guest import exports

    begin_sample = unittest.enterModuleContext(mock.patch("wit_world.imports.host.begin_sample"))


def plugin(base, **methods):
    return type("Plugin", (base,), {name: staticmethod(call) for name, call in methods.items()})


def dataset(get=None, describe=None):
    export = exports.Dataset(plugin(sdk.Dataset, get=get, describe=describe))
    export.open("{}", wit.Role(wit.Mode.TRAIN, 7, None))
    return export


def opened(export, base, **methods):
    export = export(plugin(base, **methods))
    export.open("{}", wit.Description(10, []))
    return export


class ExportsTest(unittest.TestCase):
    def failure(self, call, *arguments):
        try:
            call(*arguments)
        except Err as error:
            return error.value
        self.fail("the call did not fail")

    def test_the_random_module_follows_the_sample(self):
        export = dataset(lambda _: sdk.Sample({"x": sdk.Tensor.float32(random.gauss(0, 1))}))
        begin_sample.reset_mock()
        first, second = export.get([1, 2])
        self.assertEqual(begin_sample.mock_calls, [mock.call(0), mock.call(1)])
        self.assertEqual(export.get([2, 1]), [second, first])
        self.assertNotEqual(first.tensors, second.tensors)
        self.assertEqual(first.name, "sample 1")

    def test_the_random_module_follows_the_position(self):
        export = opened(exports.Sampler, sdk.Sampler, index=lambda *_: random.randrange(1000))
        epoch = wit.Epoch(0, 1000, 8, 7)
        self.assertEqual(export.page(epoch, 0, 6)[3:], export.page(epoch, 3, 3))

    def test_any_exception_is_an_error(self):
        self.assertEqual(self.failure(dataset(sys.exit).get, [3]).message, "SystemExit: 3")

    def test_a_config_error_has_its_key(self):
        role = wit.Role(wit.Mode.TRAIN, 7, None)
        self.assertEqual(self.failure(dataset().open, '{"x": 1}', role).key, "x")

    def test_what_the_contract_cannot_carry_is_an_error(self):
        for description, words in [
            (None, "the result of `describe` must be of type Description, not None"),
            (sdk.Description(-1, []), "Description.length must be from 0 to 2**64 - 1, not -1"),
            (sdk.Description(1, [sdk.Field("x", "float64")]), "the dtype of `x` must be 'float32'"),
            (sdk.Description(1, [sdk.Field("x", "uint8", [-1])]), "the sizes of `x` must be from"),
            (sdk.Description(1, [sdk.Field.of_classes("x", [0])]), "the classes of `x` must be"),
        ]:
            with self.subTest(words):
                export = dataset(describe=mock.Mock(return_value=description))
                self.assertIn(words, self.failure(export.describe).message)

    def test_a_lone_surrogate_is_escaped(self):
        [sample] = dataset(lambda _: sdk.Sample(texts={"name": "a\udcff"})).get([0])
        self.assertEqual(sample.texts, [("name", r"a\udcff")])

    def test_batches_and_samples_cross_unchanged(self):
        tensors = [
            ("f", wit.Tensor([1, 2], wit.Elements_Float32([0.5, 2.0]))),
            ("i", wit.Tensor([1], wit.Elements_Int64([-100]))),
            ("u", wit.Tensor([1], wit.Elements_Uint8(b"\xff"))),
        ]
        batch = wit.Batch(1, tensors, [("t", ["a"])])
        export = opened(exports.Transform, sdk.Transform, map_batch=lambda batch, _: batch)
        spelt = [*tensors[:2], ("u", wit.Tensor([1], wit.Elements_Latin1("\xff")))]
        returned = wit.Batch(1, spelt, batch.texts)
        self.assertEqual(export.map_batch(batch, 1), returned)

        def collate(samples, _):
            return sdk.Batch(1, samples[0].tensors, {"t": [samples[0].texts["t"]]})

        export = opened(exports.Transform, sdk.Transform, collate=collate)
        self.assertEqual(export.collate([wit.Sample("s", tensors, [("t", "a")])], 1), returned)

    def test_each_request_has_its_variant(self):
        for request, expected in [
            (sdk.Score(range(2), ("a",)), wit.Request_Score(wit.Scoring([0, 1], ["a"]))),
            (sdk.Read([1], ["a"]), wit.Request_Read(wit.Scoring([1], ["a"]))),
            (sdk.Revise(bytearray(b"a")), wit.Request_Revise(b"a")),
            (sdk.EpochPlan(3), wit.Request_Begin(wit.EpochPlan(3, False, []))),
        ]:
            prepare = mock.Mock(return_value=request)
            export = opened(exports.Sampler, sdk.Sampler, index=None, prepare=prepare)
            self.assertEqual(export.prepare(wit.Epoch(0, 3, 1, 7)), expected)

    def test_finish_empties_the_tally(self):
        def finish(tally):
            return [sdk.Figure("sum", sum(tally), "when_lower")]

        methods = {"records": None, "tally": list, "fold": list.append, "finish": finish}
        export = opened(exports.Metric, sdk.Metric, **methods)
        export.fold(["1", "2"])
        self.assertEqual([export.finish()[0].value, export.finish()[0].value], [3, 0])
