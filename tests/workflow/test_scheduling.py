from pathlib import Path

import pytest

from silvamap.workflow.plan import Job, JobResources, Plan


def build_job(seconds, *dependencies):
    resources = JobResources(max_threads=8, expected_seconds=seconds)
    return Job(parameter_key="", dependencies=dependencies, resources=resources)


def build_test_plan(jobs, pending=None):
    return Plan(
        output_directory=Path(),
        config_path=Path(),
        settings_json="{}",
        metadata_json="{}",
        device="cpu",
        jobs=jobs,
        protected_inputs=(),
        pending=tuple(pending or jobs),
    )


@pytest.mark.parametrize(
    ("seconds", "core_count", "expected"),
    [
        ([10, 10, 10], 2, [1, 1, 1]),
        ([10, 10], 8, [4, 4]),
        ([60, 20, 20], 2, [1, 1, 1]),
        ([900, 50, 50], 2, [2, 1, 1]),
        ([900, 50, 50], 32, [8, 1, 1]),
        ([10, 10], None, [8, 8]),
    ],
)
def test_compute_thread_count_divides_cores_by_expected_work(seconds, core_count, expected):
    plan = build_test_plan({f"fit/svm/{i}": build_job(value) for i, value in enumerate(seconds)})
    counts = [plan.compute_thread_count("fit", ["svm", i], core_count) for i in range(len(seconds))]
    assert counts == expected


def test_compute_thread_count_is_the_same_on_resuming():
    jobs = {"fit/svm/0": build_job(10), "fit/gru/0": build_job(900)}
    assert build_test_plan(jobs, ["fit/svm/0"]).compute_thread_count("fit", ["svm", 0], 4) == 1


def test_remaining_seconds_follow_the_longest_chain():
    jobs = {
        "samples": build_job(1),
        "fit/svm/0": build_job(10, "samples"),
        "fit/gru/0": build_job(100, "samples"),
        "explain/svm": build_job(30, "fit/svm/0"),
        "score": build_job(5, "fit/svm/0", "fit/gru/0"),
    }
    assert list(build_test_plan(jobs).remaining_seconds.values()) == [106, 40, 105, 30, 5]
