"""workers="auto" beside a sweep of fixed counts."""
