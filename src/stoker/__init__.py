"""A fast data-loading runtime for machine learning."""
