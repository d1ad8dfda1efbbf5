"""The baseline for a study of a sample table: pandas and scikit-learn on all cores.

`python -m benchmarks.table_script CONFIG` prints the macro-F1 of a 500-tree forest over the table's
folds, and then fits it to all samples. The table is long, with the same dates for every sample.
"""

import sys
from pathlib import Path

import pandas as pd
import yaml
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import f1_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict


def main(config: Path) -> None:
    settings = yaml.safe_load(config.read_text())
    columns = settings["samples"]
    table = pd.read_parquet(config.parent / columns["path"])
    features = table.pivot_table(columns["bands"], columns["id"], columns["date"]).to_numpy()
    samples = table.groupby(columns["id"]).first()
    labels = samples[columns["class_field"]].to_numpy()
    forest = RandomForestClassifier(500, n_jobs=-1, random_state=0)
    folds = PredefinedSplit(samples[settings["split"]["fold_field"]])
    predicted = cross_val_predict(forest, features, labels, cv=folds)
    forest.fit(features, labels)
    print(f1_score(labels, predicted, average="macro"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
