"""Categories, gaps and scales, held to NumPy."""

import csv
from pathlib import Path

import numpy as np
import pyarrow
from pyarrow import parquet
from scipy import stats

from configs import ConfigCase, write_rows


def houses(count=300):
    random = np.random.default_rng(0)

    def house(nth):
        area, town = round(random.uniform(40, 200), 1), int(random.integers(3))
        price = int(1500 * area + 60_000 * town + random.normal(0, 3000))
        return {
            "id": nth + 1,
            "area": None if nth % 25 == 3 else area,
            "town": ["Ayr", "Bath", "Čáslav"][town],
            "price": price,
        }

    return [house(nth) for nth in range(count)]


def write(path, rows):
    if path.endswith(".parquet"):
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.endswith(".jsonl"):
        write_rows(path, rows)
    else:
        with Path(path).open("w") as file:
            csv.writer(file).writerows([rows[0], *(it.values() for it in rows)])
    return path


def line_of(row):
    return int(row["sample"].rpartition(":")[2])


class Tables(ConfigCase):
    def test_statistics_come_from_the_training_share_and_serve_new_rows(self):
        rows = houses()
        keys = {
            "label": "price",
            "ignore": ["id"],
            "categorical": ["town"],
            "missing": "median",
            "standardize": True,
        }
        data = {
            "train": {"plugin": "csv", "path": write("a.csv", rows), **keys},
            "eval": {"holdout": 0.2},
        }
        model, metrics = {"plugin": "mlp", "hidden": []}, [{"plugin": "regression"}]
        self.train(
            {
                "model": model,
                "data": data,
                "loss": {"plugin": "mse"},
                "metrics": metrics,
                "train": {"epochs": 3, "batch": 16},
            }
        )
        predicted = self.predict()
        held = [rows[line_of(it) - 2] for it in predicted]
        trained = [it for it in rows if it not in held]
        self.assertEqual((len(held), len(trained)), (60, 240))

        areas = np.array([it["area"] for it in trained if it["area"]])
        median, prices = np.median(areas), np.array([it["price"] for it in trained])
        weight, bias = (it.numpy() for _, it in sorted(self.weights().items(), reverse=True))

        def price(row):
            area = ((row["area"] or median) - areas.mean()) / areas.std()
            towns = [row["town"] == it for it in ["Ayr", "Bath", "Čáslav"]]
            return (weight @ [area, not row["area"], *towns, not any(towns)] + bias)[
                0
            ] * prices.std() + prices.mean()

        np.testing.assert_allclose(
            [it["prediction"] for it in predicted], [*map(price, held)], rtol=1e-4
        )
        errors, figures = np.array([price(it) - it["price"] for it in held]), self.summary()["eval"]
        r2 = 1 - (errors**2).mean() / np.var([it["price"] for it in held])
        np.testing.assert_allclose(
            [figures[it] for it in ("rmse", "mae", "r2")],
            [(errors**2).mean() ** 0.5, abs(errors).mean(), r2],
            rtol=1e-3,
        )

        Path("a.csv").unlink()
        new = [{"town": "Bath", "area": None}, {"town": "Zug", "area": 80.0}]
        predicted = self.predict("--input", write("new.csv", new))
        np.testing.assert_allclose(
            [it["prediction"] for it in predicted], [*map(price, new)], rtol=1e-4
        )

    def test_init_gives_one_result_for_every_format(self):
        hashes = set()
        for name in ["a.csv", "a.jsonl", "a.parquet"]:
            said = self.ask("init", write(name, houses()))
            self.assert_says(said, '"price": a regression target', 'Left out "id"')
            self.ask("--device=cpu", "--out=run", "--overwrite")
            self.assertGreater(self.summary()["eval"]["r2"], 0.9)
            hashes.add(self.summary()["weights_sha256"])
            Path("trainer.toml").unlink()
            self.ask(
                "--device=cpu", "--from=run", "--out=next", "--set=train.epochs=41", "--overwrite"
            )
            self.assertEqual(self.summary("next")["steps"], 41 * 4)
        self.assertEqual(len(hashes), 1)

    def test_many_categories_are_embedded_and_auc_is_the_rank_statistic(self):
        rows = [
            {"shop": f"s{nth % 150}", "label": ["no", "yes"][(nth % 150 % 2) ^ (nth % 7 == 0)]}
            for nth in range(1500)
        ]
        self.ask("init", write("a.csv", rows))
        self.assertIn('embedded = ["shop"]', Path("trainer.toml").read_text())
        self.ask("--device=cpu", "--out=run")
        predicted = self.predict()
        yes, no = (
            [it["score"] for it in predicted if rows[line_of(it) - 2]["label"] == label]
            for label in ["yes", "no"]
        )
        self.assertEqual((len(yes), len(no)), (150, 150))
        auc = stats.mannwhitneyu(yes, no).statistic / 150**2
        self.assertAlmostEqual(self.summary()["eval"]["auc"], auc)
        self.assertGreater(auc, 0.75)
        self.assertEqual(len(self.predict("--input", write("new.csv", [{"shop": "new"}]))), 1)

    def test_many_columns_of_categories_open_within_the_default_deadline(self):
        names = [f"c{nth:05}" for nth in range(20_000)]
        rows = [dict.fromkeys(names, it) | {"label": it} for it in "abab"]
        data = {"plugin": "csv", "path": write("a.csv", rows), "label": "label"}
        config = {
            "model": {"plugin": "mlp", "hidden": []},
            "data": {"train": data | {"categorical": names}},
            "train": {"max_steps": 1, "batch": 4},
        }
        self.train(config)
        # Each has a place for values that training has not seen.
        self.assertIn((2, 3 * len(names)), [it.shape for it in self.weights().values()])

    def test_what_looks_like_a_slip_is_pointed_out(self):
        rows = [it | {"area": f"{nth} m²"} for nth, it in enumerate(houses())]
        rows[7]["town"] = "AYR"
        said = self.ask("init", write("a.csv", rows))
        self.assert_says(said, 'Left out "area", as in "0 m²"', "`AYR`", "two categories")
        Path("trainer.toml").unlink()
        self.assert_says(self.ask("init", "a.csv", "--label=area", status=2), "0 m²", "--label")

    def test_a_file_that_is_added_cannot_move_the_holdout(self):
        Path("parts").mkdir()
        self.ask("init", write("parts/a.csv", houses()))
        self.ask("--device=cpu", "--out=run", "--set=data.train.path=parts")
        self.ask("eval", "run")
        write("parts/b.csv", houses(3))
        self.assert_says(self.ask("eval", "run", status=2), "the holdout would move")
