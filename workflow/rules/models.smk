rule samples:
    output:
        touch(adapter.get_output("samples")),
    log:
        "logs/samples.log",
    message:
        adapter.get_message("samples")
    priority: adapter.get_priority("samples")
    threads: adapter.get_threads("samples")
    resources:
        **adapter.get_resources("samples"),
    shell:
        "{JOB_COMMAND} samples" + JOB_OPTIONS


rule pretrain:
    """One network on the unlabelled pixels outside a fold's test blocks."""
    input:
        adapter.get_inputs("pretrain"),
    output:
        touch(adapter.get_output("pretrain")),
    log:
        "logs/pretrain/{model}/{fold}.log",
    message:
        adapter.get_message("pretrain")
    priority: adapter.get_priority("pretrain")
    threads: adapter.get_threads("pretrain")
    resources:
        **adapter.get_resources("pretrain"),
    shell:
        "{JOB_COMMAND} pretrain {wildcards.model:q} {wildcards.fold:q}" + JOB_OPTIONS


rule fit:
    """One model on one fold, with its held-out predictions. A rerun resumes from checkpoints."""
    input:
        adapter.get_inputs("fit"),
    output:
        touch(adapter.get_output("fit")),
    log:
        "logs/fit/{model}/{fold}.log",
    message:
        adapter.get_message("fit")
    priority: adapter.get_priority("fit")
    threads: adapter.get_threads("fit")
    resources:
        **adapter.get_resources("fit"),
    shell:
        "{JOB_COMMAND} fit {wildcards.model:q} {wildcards.fold:q}" + JOB_OPTIONS


rule explain:
    input:
        adapter.get_inputs("explain"),
    output:
        touch(adapter.get_output("explain")),
    log:
        "logs/explain/{model}.log",
    message:
        adapter.get_message("explain")
    priority: adapter.get_priority("explain")
    threads: adapter.get_threads("explain")
    resources:
        **adapter.get_resources("explain"),
    shell:
        "{JOB_COMMAND} explain {wildcards.model:q}" + JOB_OPTIONS


rule importance:
    input:
        adapter.get_inputs("importance"),
    output:
        touch(adapter.get_output("importance")),
    log:
        "logs/importance.log",
    message:
        adapter.get_message("importance")
    priority: adapter.get_priority("importance")
    threads: adapter.get_threads("importance")
    resources:
        **adapter.get_resources("importance"),
    shell:
        "{JOB_COMMAND} importance" + JOB_OPTIONS


rule score:
    input:
        adapter.get_inputs("score"),
    output:
        touch(adapter.get_output("score")),
    log:
        "logs/score.log",
    message:
        adapter.get_message("score")
    priority: adapter.get_priority("score")
    threads: adapter.get_threads("score")
    resources:
        **adapter.get_resources("score"),
    shell:
        "{JOB_COMMAND} score" + JOB_OPTIONS


rule evaluate:
    input:
        adapter.get_inputs("evaluate"),
    output:
        touch(adapter.get_output("evaluate")),
    log:
        "logs/evaluate.log",
    message:
        adapter.get_message("evaluate")
    priority: adapter.get_priority("evaluate")
    threads: adapter.get_threads("evaluate")
    resources:
        **adapter.get_resources("evaluate"),
    shell:
        "{JOB_COMMAND} evaluate" + JOB_OPTIONS
