rule provenance:
    input:
        adapter.get_inputs("provenance"),
    output:
        touch(adapter.get_output("provenance")),
    log:
        "logs/provenance.log",
    message:
        adapter.get_message("provenance")
    priority: adapter.get_priority("provenance")
    threads: adapter.get_threads("provenance")
    resources:
        **adapter.get_resources("provenance"),
    shell:
        "{JOB_COMMAND} provenance" + JOB_OPTIONS


rule write_report:
    input:
        adapter.get_inputs("report"),
    output:
        touch(adapter.get_output("report")),
    log:
        "logs/report.log",
    message:
        adapter.get_message("report")
    priority: adapter.get_priority("report")
    threads: adapter.get_threads("report")
    resources:
        **adapter.get_resources("report"),
    shell:
        "{JOB_COMMAND} report" + JOB_OPTIONS
