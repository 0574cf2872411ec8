"""`pytest --outcomes FILE`, with which a run that is cut off loses no result and can go on."""

import pytest


class Outcomes:
    """Each line of the file is an outcome, seconds and a test. `FILE.why` has the failures."""

    def __init__(self, path, worker):
        self.path, self.is_worker = path, worker is not None
        if self.is_worker:  # One that replaces a crashed worker must collect the same tests.
            self.done = set(worker["done"])
        else:
            path.touch()
            self.done = {line.split(" ", 2)[-1] for line in path.read_text().splitlines()}

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node):
        node.workerinput["done"] = list(self.done)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if item.nodeid not in self.done]

    def pytest_collectreport(self, report):
        if report.failed and report.nodeid not in self.done:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report):
        if self.is_worker or (report.passed and report.when != "call"):
            return
        with self.path.open("a") as file:
            print(report.outcome, f"{getattr(report, 'duration', 0):.1f}", report.nodeid, file=file)
        if report.failed:
            with open(f"{self.path}.why", "a") as file:
                print("=====", report.nodeid, report.longreprtext, sep="\n", file=file)
