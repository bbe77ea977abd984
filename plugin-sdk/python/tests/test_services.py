import unittest

from trainer_sdk import Dataset, Description, Sample, host, index, testing


class Indexed(Dataset):
    def build_index(self, role):
        self.built = True
        index.append(b"abc")

    def describe(self):
        return Description(index.size(), [])

    def get(self, at):
        return Sample(texts={"letter": index.read(at, 1).decode()})


class NativeServicesTest(unittest.TestCase):
    def test_only_the_index_outlives_its_build(self):
        dataset = Indexed()
        for _ in range(2):
            testing.open_dataset(dataset)
        self.assertEqual((dataset.describe().length, dataset.get(2).texts), (3, {"letter": "c"}))
        self.assertFalse(hasattr(dataset, "built"))
        with self.assertRaises(OSError):
            dataset.get(3)

    def test_the_log_and_kept_files_can_be_read(self):
        with self.assertLogs("trainer_sdk") as log:
            host.warn("look")
        self.assertEqual(log.output, ["WARNING:trainer_sdk:look"])
        host.keep("a.txt", b"a")
        self.assertEqual([testing.take_kept(), testing.take_kept()], [{"a.txt": b"a"}, {}])
