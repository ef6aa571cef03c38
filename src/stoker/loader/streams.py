"""The name under which ``stoker.grain`` imports ``too_short``."""

from stoker.loader.iterables import too_short as too_short
