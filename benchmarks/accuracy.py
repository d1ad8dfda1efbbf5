"""Held-out accuracy over several seeds: `python -m benchmarks.accuracy EXPERIMENT CONFIG…`.

- `table` runs each study with its own models, without maps or explanations.
- `curve` trains on a fraction of the labelled stands, with and without pretraining. Validation and
  test samples stay the same, so that the points are comparable.
- `ablations` runs the four papers' ablations on a study with imagery.

Results stay under `--output`, so an interrupted run resumes.
"""

import argparse
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import silvamap
from silvamap.config.loading import load_settings, parse_overrides
from silvamap.core.metrics import compute_macro_f1
from silvamap.evaluation.comparison import VARIANT_SEPARATOR
from silvamap.evaluation.fold import Fold
from silvamap.evaluation.pretraining import pretrain_fold
from silvamap.io.region import build_region
from silvamap.models.options.tabular import LdaOptions, MlpOptions, RandomForestOptions
from silvamap.sampling.splits.split import TRAIN, VALIDATION
from silvamap.sources.simulated import Landscape
from silvamap.sources.simulated.inventory import write_stands
from silvamap.training.context import FitContext
from silvamap.training.fit import fit_model
from silvamap.workflow import fits
from silvamap.workflow.execution.launcher import load_study_settings, plan_study
from silvamap.workflow.study import Study

STAND_FRACTIONS = (0.1, 0.3, 1.0)
# With 150 samples a class, the 58 fits of these sizes take under two hours on one core.
ABLATED_MODELS = {
    "gds-mamba": {"epochs": 20},
    "gru": {"epochs": 30, "funnel": False, "layers": 2},
    "rsmamba": {"epochs": 20},
    # The pixel path would supply the accuracy of every variant.
    "m-moenet": {"epochs": 30, "patience": 30, "width": 16, "blocks": 1, "full_resolution": False},
}
PRETRAIN_EPOCHS = 10
Overrides = Mapping[str, Any]


def run_table(config: Path, overrides: Overrides) -> pd.DataFrame:
    models = {
        name: {**model.model_dump(exclude_unset=True), "explain": False}
        for name, model in load_settings(config, overrides).models.items()
    }
    output_directory = silvamap.run(config, overrides={**overrides, "models": models})
    return pd.read_csv(output_directory / "comparison.csv")[["model", "accuracy", "macro_f1"]]


def run_ablations(config: Path, overrides: Overrides) -> pd.DataFrame:
    """Fit each variant once. `final_loss_change` shows whether it has converged."""
    models = {
        name: {**options, "ablate": True, "explain": False, "refit": False}
        for name, options in ABLATED_MODELS.items()
    }
    overrides = {"models": models, **overrides}
    scores = pd.read_csv(silvamap.run(config, overrides=overrides) / "ablations.csv")
    study = _open_study(config, overrides)
    names = scores["model"] + VARIANT_SEPARATOR + scores["variant"]
    names = names.str.removesuffix(f"{VARIANT_SEPARATOR}full")
    scores["final_loss_change"] = [_compute_final_loss_change(study, name) for name in names]
    return scores[["model", "variant", "accuracy", "macro_f1", "final_loss_change"]]


def _open_study(config: Path, overrides: Overrides) -> Study:
    return Study.from_plan(plan_study(load_study_settings(config, overrides), config, write=False))


def _compute_final_loss_change(study: Study, model_name: str) -> float:
    """Return the relative change of the validation loss over the last fifth of the epochs."""
    history = study.read_fit_record(model_name, study.split_summary.folds[0]).history
    losses = [epoch["validation_loss"] for epoch in history]
    return losses[-1] / losses[len(losses) * 4 // 5 - 1] - 1


def run_curve(config: Path, overrides: Overrides) -> pd.DataFrame:
    """Score raw predictions on the first fold's validation samples, which no fit here reads."""
    # A run with the cheapest model stores the samples and their imagery.
    network = load_settings(config, overrides).models["gds-mamba"].build_options()
    cheap_models = {"gds-mamba": {"epochs": 1, "refit": False, "explain": False}}
    overrides = {**overrides, "models": cheap_models}
    silvamap.run(config, overrides=overrides)
    study = _open_study(config, overrides)
    fold = fits.open_fold(study, "gds-mamba", study.split_summary.folds[0])
    fold = replace(fold, options=replace(network, pretrain_epochs=PRETRAIN_EPOCHS))
    context = FitContext(len(study.samples.legend), study.settings.seed, study.settings.device)
    pretrained_context = replace(
        context,
        pretrained_predictor=pretrain_fold(fold, fits.list_stored_chunks(study), context),
        pretrained_class_indices=[-1] * context.class_count,
    )
    columns = ["model", "training stands", "macro_f1"]
    return pd.DataFrame(_score_fractions(fold, context, pretrained_context), columns=columns)


def _score_fractions(
    fold: Fold, context: FitContext, pretrained_context: FitContext
) -> Iterator[tuple[str, str, float]]:
    train = fold.read_role_examples(TRAIN)
    validation = fold.read_role_examples(VALIDATION)
    stand_ids = np.where(train.stand_ids < 0, -1 - np.arange(len(train)), train.stand_ids)
    stands = pd.DataFrame({"stand": stand_ids, "label": train.targets.argmax(1)})
    stands = stands.drop_duplicates("stand").sample(frac=1, random_state=context.seed)
    ranks = stands.groupby("label").cumcount() / stands.groupby("label")["stand"].transform("size")
    for fraction in STAND_FRACTIONS:
        subset = train.take(np.flatnonzero(np.isin(stand_ids, stands["stand"][ranks < fraction])))
        # Small subsets get more epochs, so that they are not simply trained for fewer steps.
        network = replace(fold.options, epochs=round(fold.options.epochs / fraction**0.5))
        for name, (options, fit_context) in {
            "gds-mamba": (network, context),
            "gds-mamba, pretrained": (network, pretrained_context),
            "mlp": (MlpOptions(), context),
            "lda": (LdaOptions(), context),
            "random-forest": (RandomForestOptions(), context),
        }.items():
            predictor = fit_model(options, subset, subset.take(np.arange(0)), fit_context).predictor
            predicted = predictor.predict_samples(validation.patches).argmax(1)
            score = compute_macro_f1(validation.targets.argmax(1), predicted, context.class_count)
            yield name, f"{fraction:.0%}", score


EXPERIMENTS = {"table": run_table, "curve": run_curve, "ablations": run_ablations}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("configs", nargs="+", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--output", type=Path, default=Path("results/accuracy"))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    for config in arguments.configs:
        tables = []
        for seed in arguments.seeds:
            directory = arguments.output / f"{arguments.experiment}-{config.stem}-{seed}"
            overrides = {"seed": seed, "output": directory, "years": [], "areas": {}}
            overrides |= _relabel_simulated_forest(config, seed, arguments.output)
            overrides |= parse_overrides(arguments.set)
            tables.append(EXPERIMENTS[arguments.experiment](config, overrides))
        scores = pd.concat(tables)
        keys = list(scores.select_dtypes(exclude="number"))
        summary = scores.groupby(keys, sort=False).agg(["mean", "std"]).round(3)
        print(f"\n{config}, seeds {arguments.seeds}\n{summary.to_string()}", flush=True)


def _relabel_simulated_forest(config: Path, seed: int, output_directory: Path) -> Overrides:
    """The seed also decides a simulated landscape, so its stands must be drawn again."""
    settings = load_settings(config)
    if not any(source.provider == "simulated" for source in settings.sources.values()):
        return {}
    path = output_directory / f"{config.stem}-stands-{seed}.geojson"
    if not path.exists():
        grid = build_region(settings.region).grid
        write_stands(path, Landscape(seed), grid, settings.labels.year)
    return {"labels.path": path}


if __name__ == "__main__":
    main()
