"""The places where workers run, all behind the protocol in ``base``."""
