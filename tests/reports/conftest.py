from tests.reports.browser import browser, visit  # noqa: F401 (fixtures)
