rule ingest:
    """A group of one source's chunks. A rerun keeps the chunks that are already stored."""
    output:
        touch(adapter.get_output("ingest")),
    log:
        "logs/ingest/{source}/{season}-{group}.log",
    message:
        adapter.get_message("ingest")
    priority: adapter.get_priority("ingest")
    threads: adapter.get_threads("ingest")
    resources:
        **adapter.get_resources("ingest"),
    shell:
        "{JOB_COMMAND} ingest {wildcards.source:q} {wildcards.season:q} {wildcards.group:q}" + JOB_OPTIONS


rule download:
    """All imagery and nothing else, for a login node."""
    input:
        adapter.list_targets(imagery=True),
