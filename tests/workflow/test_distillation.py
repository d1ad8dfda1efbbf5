import numpy as np
import pandas as pd
import pytest
from support.studies import count_pending_jobs, plan_run, run_in_process, write_test_study

from silvamap.core.errors import UserError
from silvamap.sampling.splits.split import TRAIN, VALIDATION
from silvamap.workflow import fits
from silvamap.workflow.study import Study

MODELS = {
    "student": {"architecture": "mlp", "teacher": "ensemble", "steps": 300, "explain": False},
    "ensemble": {"members": ["lda", "random-forest"], "explain": False},
    "lda": {"explain": False},
    "random-forest": {"trees": 10, "explain": False},
}

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    config = write_test_study(tmp_path_factory.mktemp("distillation"), models=MODELS, years=[])
    run_in_process(config)
    return config


def test_student_agrees_with_its_teacher_on_test_samples(config):
    student, teacher = (
        pd.read_csv(config.parent / f"results/models/{name}/predictions.csv")["predicted"]
        for name in ("student", "ensemble")
    )
    assert (student == teacher).mean() > 0.8


@pytest.mark.parametrize("role", [TRAIN, VALIDATION])
def test_teacher_labels_only_the_blocks_of_a_role_with_its_tested_fit(config, role):
    study = Study.from_plan(plan_run(config))
    fold = fits.open_fold(study, "student", "0")
    teacher = fits.load_teacher(study, fold, "0", 1)
    assert list(teacher.tested_predictor.members) == ["lda", "random-forest"]
    labelled = fold.read_role_examples(role)
    extended = teacher.extend_examples(labelled, role)
    taught = extended.take(np.arange(len(labelled), len(extended)))
    roles = fold.split.get_pixel_roles("0", *taught.pixel_coordinates[:, 1:].T)
    assert np.unique(roles).tolist() == [role]
    expected = teacher.calibration.apply(teacher.tested_predictor.predict_samples(taught.patches))
    np.testing.assert_allclose(taught.targets, expected, atol=1e-4)


def test_student_is_fitted_again_after_a_member_of_its_teacher(config):
    assert count_pending_jobs(config, {"models.random-forest.trees": 11})["fit"] == 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"models.student.teacher": "ensembel"},
            r"models\.student\.teacher: 'ensembel'.*'ensemble'",
        ),
        ({"models.student.teacher": "student"}, "has a teacher itself"),
        ({"models.ensemble.members": ["lda", "student"]}, "is an ensemble or a student"),
    ],
)
def test_invalid_teachers_are_refused(config, overrides, message):
    with pytest.raises(UserError, match=message):
        plan_run(config, overrides)
