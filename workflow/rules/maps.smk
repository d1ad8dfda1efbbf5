rule predict:
    """A group of tiles. A rerun keeps the tiles that are already stored."""
    input:
        adapter.get_inputs("predict"),
    output:
        touch(adapter.get_output("predict")),
    log:
        "logs/predict/{year}/{group}.log",
    message:
        adapter.get_message("predict")
    priority: adapter.get_priority("predict")
    threads: adapter.get_threads("predict")
    resources:
        **adapter.get_resources("predict"),
    shell:
        "{JOB_COMMAND} predict {wildcards.year:q} {wildcards.group:q}" + JOB_OPTIONS


rule backtest:
    input:
        adapter.get_inputs("backtest"),
    output:
        touch(adapter.get_output("backtest")),
    log:
        "logs/backtest/{year}.log",
    message:
        adapter.get_message("backtest")
    priority: adapter.get_priority("backtest")
    threads: adapter.get_threads("backtest")
    resources:
        **adapter.get_resources("backtest"),
    shell:
        "{JOB_COMMAND} backtest {wildcards.year:q}" + JOB_OPTIONS


rule smooth:
    input:
        adapter.get_inputs("smooth"),
    output:
        touch(adapter.get_output("smooth")),
    log:
        "logs/smooth/{group}.log",
    message:
        adapter.get_message("smooth")
    priority: adapter.get_priority("smooth")
    threads: adapter.get_threads("smooth")
    resources:
        **adapter.get_resources("smooth"),
    shell:
        "{JOB_COMMAND} smooth {wildcards.group:q}" + JOB_OPTIONS


rule mosaic:
    input:
        adapter.get_inputs("mosaic"),
    output:
        touch(adapter.get_output("mosaic")),
    log:
        "logs/mosaic/{year}.log",
    message:
        adapter.get_message("mosaic")
    priority: adapter.get_priority("mosaic")
    threads: adapter.get_threads("mosaic")
    resources:
        **adapter.get_resources("mosaic"),
    shell:
        "{JOB_COMMAND} mosaic {wildcards.year:q}" + JOB_OPTIONS


rule areas:
    input:
        adapter.get_inputs("areas"),
    output:
        touch(adapter.get_output("areas")),
    log:
        "logs/areas.log",
    message:
        adapter.get_message("areas")
    priority: adapter.get_priority("areas")
    threads: adapter.get_threads("areas")
    resources:
        **adapter.get_resources("areas"),
    shell:
        "{JOB_COMMAND} areas" + JOB_OPTIONS
