import argparse
import subprocess
import sys

import pytest

import stoker
from stoker.cli.main import COMMANDS, build_parser, main


def exit_code(*arguments):
    with pytest.raises(SystemExit) as exit:
        main(arguments)
    return exit.value.code


def test_the_help_names_every_command(capsys):
    assert exit_code("--help") == 0
    text = capsys.readouterr().out
    assert all(name in text for name in COMMANDS)
    assert "loader.report()" in text


def test_the_whole_parser_describes_every_argument_of_every_command():
    (commands,) = (action.choices for action in build_parser()._actions if isinstance(action.choices, dict))
    for name, command in commands.items():
        assert len(command._actions) > 1, name
        shown = [action.help for action in command._actions if action.help != argparse.SUPPRESS]
        assert all(len(text.partition("(default")[0].split()) >= 3 for text in shown), name


def test_a_run_imports_only_its_own_command():
    code = "import sys; from stoker.cli.main import main\ntry: main(['pack', '-h'])\nfinally: print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert [name for name in COMMANDS if f"stoker.cli.{name}" in modules] == ["pack"]


def test_the_version_is_printed(capsys):
    assert exit_code("--version") == 0
    assert capsys.readouterr().out == f"stoker {stoker.__version__}\n"


@pytest.mark.parametrize("arguments", [(), ("fly",)])
def test_a_missing_or_unknown_command_is_a_usage_error(capsys, arguments):
    assert exit_code(*arguments) == 2
    assert "usage: stoker" in capsys.readouterr().err


def test_the_help_of_run_imports_no_framework():
    command = [sys.executable, "-X", "importtime", "-m", "stoker", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--threads-per-worker" in done.stdout
    assert not {"torch", "numpy"} & set(done.stderr.split())


@pytest.mark.parametrize("name", ["doctor", "explain", "tune"])
def test_a_command_leaves_numpy_for_the_users_code_to_import(name):
    command = [sys.executable, "-X", "importtime", "-m", "stoker", name, "--help"]
    assert not {"torch", "numpy"} & set(
        subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    )
