import unittest

from trainer_sdk import Sample, Tensor


class TensorTest(unittest.TestCase):
    def test_nested_lists_come_back(self):
        for data, shape in [(3, ()), ([], (0,)), ([[], []], (2, 0)), ([[[1], [2]]], (1, 2, 1))]:
            with self.subTest(data):
                tensor = Tensor.int64(data)
                self.assertEqual((tensor.shape, tensor.tolist()), (shape, data))

    def test_any_iterable_takes_a_shape(self):
        tensor = Tensor.float32((n / 2 for n in range(4)), shape=[2, 2])
        self.assertEqual((tensor.dtype, tensor.tolist()), ("float32", [[0, 0.5], [1, 1.5]]))

    def test_bytes_are_elements_of_any_type(self):
        for make in Tensor.uint8, Tensor.int64, Tensor.float32:
            self.assertEqual(make(b"\x01\x02\x03\xff").tolist(), [1, 2, 3, 255])

    def test_what_does_not_fit_is_refused(self):
        for make, data, words in [
            (Tensor.float32, ["1"], "does not fit float32"),
            (Tensor.float32, [1, [2]], "does not fit float32"),
            (Tensor.int64, [0.5], "does not fit int64"),
            (Tensor.uint8, [256], "does not fit uint8"),
            (Tensor.float32, [[1], [2, 3]], "along dimension 1"),
            (Tensor.float32, [[1], 2], "along dimension 1"),
        ]:
            with self.subTest(data), self.assertRaisesRegex(ValueError, words):
                make(data)

    def test_the_elements_must_fill_the_shape(self):
        for shape in [3], [-1, -2]:
            with self.subTest(shape), self.assertRaisesRegex(ValueError, "do not fill"):
                Tensor.int64([1, 2], shape)

    def test_an_unknown_name_lists_the_others(self):
        with self.assertRaisesRegex(LookupError, "unknown name `x`, expected one of `input`"):
            Sample({"input": Tensor.int64(1)})["x"]
