"""One module per runtime. Importing one imports its runtime, so callers do it lazily."""
