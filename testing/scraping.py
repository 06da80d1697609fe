"""Reading the Prometheus endpoint of the Ray that this process is connected to."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import requests
from prometheus_client.parser import text_string_to_metric_families

PREFIX = "ray_orchestrator_"


def scrape(port, run):
    """The type, labels and value of each of a run's series, by its name."""
    from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

    answer = requests.get(f"http://127.0.0.1:{port}/metrics", headers=get_auth_headers_if_auth_enabled({}), timeout=60)
    answer.raise_for_status()
    own = "\n".join(line for line in answer.text.splitlines() if PREFIX in line)
    return {
        sample.name: (family.type, sample.labels, sample.value)
        for family in text_string_to_metric_families(own)
        for sample in family.samples
        if sample.labels["run"] == run
    }


@contextmanager
def scraping(port, run):
    """Yields a future of the scrapes that had the run in them, up to the first after its end."""
    deadline = float("inf")

    def follow():
        scrapes, ended = [], 0
        while ended < 2 and time.monotonic() < deadline:  # the first may have caught a report half way
            time.sleep(1)
            with suppress(requests.ConnectionError):  # the node's agent starts after the node
                if f"{PREFIX}running" in (series := scrape(port, run)):
                    scrapes.append(series)
                    ended += not series[f"{PREFIX}running"][2]
        return scrapes

    with ThreadPoolExecutor(1) as thread:
        try:
            yield thread.submit(follow)
        finally:
            deadline = time.monotonic() + 60
