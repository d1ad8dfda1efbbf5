from types import SimpleNamespace

import pytest

from silvamap.evaluation.model_selection import select_best_model


def create_record(validation_macro_f1, inner_macro_f1=None):
    return SimpleNamespace(
        validation_macro_f1=validation_macro_f1,
        validation_count=100,
        inner_macro_f1=inner_macro_f1 or 0,
        inner_count=400 if inner_macro_f1 else 0,
    )


def test_select_best_model_ranks_cheap_models_by_inner_folds_too():
    records = {"forest": create_record(0.82, 0.60), "lda": create_record(0.80, 0.66)}
    assert select_best_model(records, []) == "lda"


def test_select_best_model_does_not_penalise_lower_inner_scores_against_a_network():
    records = {"network": create_record(0.79), "lda": create_record(0.80, 0.5)}
    assert select_best_model(records, []) == "lda"


@pytest.mark.parametrize(("network_score", "expected"), [(0.83, "ensemble"), (0.85, "network")])
def test_select_best_model_prefers_ensemble_within_a_standard_error(network_score, expected):
    records = {"network": create_record(network_score), "ensemble": create_record(0.8)}
    assert select_best_model(records, ["ensemble"]) == expected


@pytest.mark.parametrize(("student_score", "expected"), [(0.796, "student"), (0.79, "ensemble")])
def test_select_best_model_prefers_a_student_close_to_its_teacher(student_score, expected):
    records = {"ensemble": create_record(0.8), "student": create_record(student_score)}
    assert select_best_model(records, ["ensemble"], {"student": "ensemble"}) == expected
