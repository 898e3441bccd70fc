def pytest_addoption(parser):
    group = parser.getgroup("ringway")
    group.addoption(
        "--stress-seconds", type=float, default=10.0, help="how long the stress test runs in all"
    )
    group.addoption("--stress-seed", type=int, default=0, help="what the stress test's calls are")
