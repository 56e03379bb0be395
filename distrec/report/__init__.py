"""`report.html`: one page, with nothing to fetch and no script, for a run, a sweep or a comparison."""
