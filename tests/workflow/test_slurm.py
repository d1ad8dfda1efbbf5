"""A small study through a real SLURM on this machine."""

import re
import subprocess

import numpy as np
import pytest
from support.slurm import start_single_node_cluster, wait_until
from support.studies import CLI_COMMAND, read_map, run_cli, write_test_study


@pytest.mark.system
def test_slurm_run_matches_local_run_after_a_cancelled_job(tmp_path):
    models = {
        "gds-mamba": {"epochs": 30, "explain": False},
        "random-forest": {"trees": 20, "explain": False},
    }
    config = write_test_study(tmp_path / "my study", models=models, map={"model": "gds-mamba"})
    # A network's weights depend on its threads, so both runs give it two.
    run_cli("run", config, "--cores", 2, "--", "--set-threads", "fit=2")
    with start_single_node_cluster(tmp_path / "slurm") as cluster:
        output = tmp_path / "results"
        run_cli("download", config, "--output", output)
        # There is no accounting daemon here, so accounts are disabled and squeue gives the status.
        options = "--jobs 3 --max-threads 2 --slurm-status-command squeue --slurm-no-account"
        options += " --slurm-init-seconds-before-status-checks 2 --seconds-between-status-checks 2"
        options += " --default-resources gres=gpu:1"
        command = [
            *cluster.prefix,
            *CLI_COMMAND,
            "run",
            config,
            "--output",
            output,
            "--profile=slurm",
        ]
        with (tmp_path / "log").open("w") as log:
            process = subprocess.Popen(
                [*command, "--", *options.split()], env=cluster.environment, stdout=log, stderr=log
            )
        try:
            checkpoints = output / ".work/fits/gds-mamba"
            wait_until(
                lambda: (
                    any(checkpoints.glob("*/checkpoints/*/[!.]*")) or process.poll() is not None
                ),
                "training",
            )
            fit_jobs = [
                job for job in cluster.list_jobs() if job[1] == "RUNNING" and "gds-mamba" in job[4]
            ]
            assert fit_jobs, (tmp_path / "log").read_text()
            cluster.run_command("scancel", fit_jobs[0][0])
            assert process.wait(900) == 0, (tmp_path / "log").read_text()
        finally:
            process.kill()
        jobs = cluster.list_jobs()
    assert [job[1] for job in jobs].count("CANCELLED") == 1
    assert max(job[5] for job in jobs) == "25:00"  # the partition's limit; a fit asks for more
    for _, _, gpus, tasks, rule, _ in jobs:
        is_network_fit = rule.startswith("rule_fit") and "gds-mamba" in rule
        expected_gpus = "1" if rule.startswith("rule_predict") or is_network_fit else ""
        assert (gpus.partition("gpu")[2][1:], tasks) == (expected_gpus, "1"), rule
        assert not rule.startswith("rule_ingest")
    assert "mem_mb" not in re.search("Provided resources.*", (tmp_path / "log").read_text())[0]
    np.testing.assert_array_equal(read_map(output), read_map(config.parent / "results"))
