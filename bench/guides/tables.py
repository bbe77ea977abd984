"""A scikit-learn pipeline with an MLP, on the columns that a config keeps. Prints its metric."""

import sys
import tomllib
from pathlib import Path

import pandas
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.metrics import accuracy_score, root_mean_squared_error
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler


def main() -> None:
    data = tomllib.loads(Path(sys.argv[1]).read_text())["data"]
    table = data["train"]
    train, held_out = (
        pandas.read_csv(it["path"], na_values=["?"], skipinitialspace=True)
        for it in (table, data["eval"])
    )
    label, is_quantity = table["label"], table["task"] == "regression"
    left_out = [label, "Unnamed: 0", *table.get("ignore", [])]
    categories = table.get("categorical", []) + table.get("embedded", [])
    numbers = [it for it in train.columns if it not in left_out + categories]
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), categories),
        (
            make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler()),
            numbers,
        ),
    )

    settings = {"hidden_layer_sizes": (128, 64), "early_stopping": True, "random_state": 0}
    model = (
        TransformedTargetRegressor(MLPRegressor(**settings), transformer=StandardScaler())
        if is_quantity
        else MLPClassifier(**settings)
    )
    predicted = make_pipeline(columns, model).fit(train, train[label]).predict(held_out)
    print((root_mean_squared_error if is_quantity else accuracy_score)(held_out[label], predicted))


if __name__ == "__main__":
    main()
