from tests.support import run_script


def test_a_save_that_finds_no_room_names_the_cause_and_leaves_the_old_files(tmp_path):
    script = """
        import os, resource, signal
        import numpy as np
        from stoker.graph import Graph
        from stoker.sources import write_tokens

        Graph.from_edges([0], [1]).save("graph")
        large, before = Graph.from_edges([0], [1], node_data={"x": np.zeros((2, 1 << 16))}), os.listdir("graph")
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
        for save in (lambda: large.save("graph"), lambda: write_tokens("graph/a.bin", np.arange(1 << 16))):
            try:
                save()
            except OSError as error:
                print(error)
        assert os.listdir("graph") == before and not Graph.load("graph").node_data
    """
    lines = run_script(tmp_path, script).stdout.splitlines()
    assert ["File too large: there is no room in" in line and "graph. Make some" in line for line in lines] == [
        True
    ] * 2
