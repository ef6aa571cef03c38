from tests.device.stand_in import keep_busy, stand_in  # noqa: F401
