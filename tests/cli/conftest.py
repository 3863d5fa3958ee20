import pytest

from jaxlogloss._cli.main import main


@pytest.fixture
def run_command(capsys, tmp_path, monkeypatch, lenient):
    """Run a command in a temporary directory. Return its stdout, or its stderr if it fails."""
    monkeypatch.chdir(tmp_path)

    def run_command(command, exit_status=0):
        assert main(command.split()) == exit_status
        stdout, stderr = capsys.readouterr()
        assert not (stdout if exit_status else stderr)
        return stdout or stderr

    return run_command


@pytest.fixture
def saved_figures(monkeypatch):
    from matplotlib.figure import Figure

    figures, save = [], Figure.savefig

    def record_and_save(figure, *arguments, **options):
        figures.append(figure)
        save(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", record_and_save)
    return figures
