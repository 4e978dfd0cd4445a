"""From a request to a job for an engine: templates, tools, constraints and limits."""
