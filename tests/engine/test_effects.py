"""What is read from a function's instructions."""

import numpy as np
import pytest

from stoker.engine.objects.effects import may_write, relies_on


def code_of(body):
    scope = {"np": np}
    exec("def read(self, i):\n    " + body.replace("; ", "\n    "), scope)
    return scope["read"].__code__


@pytest.mark.parametrize(
    "body",
    [
        "self.count = i",
        "row = self.rows[i]; row['x'] = 1",
        "row = self.rows[i]; row /= 2",
        "self.rows[i][:2] = 0",
        "del self.rows[i]['x']",
        "return self.rows[i].pop('x')",
        "return self.rows[i].mul_(2)",
        "return np.negative(i, out=self.rows)",
        "row = self.rows[i] if i else {}; row['x'] = 1",
        "row = {'a': self.rows}; row['a'][i] = 1",
        "return [each.append(i) for each in self.rows]",
    ],
)
def test_a_change_in_place_is_seen(body):
    assert may_write(code_of(body))


@pytest.mark.parametrize(
    "body",
    [
        "return self.rows[i : i + 9] / 2, self.rows[i] <= 3",
        "row = {}; row['x'] = self.rows[i]; return row",
        "row = []; row.append(i); return row",
        "return {name: each[i] for name, each in self.rows.items()}",
    ],
)
def test_making_a_sample_is_no_change(body):
    assert not may_write(code_of(body))


@pytest.mark.parametrize(
    ("body", "relies"),
    [
        ("return ask().id", True),
        ("info = np.ask(); return info.id + info.seed", True),
        ("info = ask(); return info.id if info else 0", False),
        ("return 0 if ask() is None else ask().id", False),
        ("try: return ask().id; except AttributeError: return 0", False),
        ("return i.id", False),
    ],
)
def test_a_result_is_relied_on_if_nothing_checks_it(body, relies):
    assert relies_on(code_of(body), "ask") == relies
