"""Bounded load from the TypeSafe SDK, with its built-in retries. Exiting the context raises if a request failed."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import httpx2
import typesafe_sdk as typesafe
from typesafe_sdk.constants import DEFAULT_TIMEOUT

from tests.cluster.cluster import API_KEY, URL
from tests.helpers import NOUL, generate_text, wait_until

CLIENT_COUNT = 6
STATE_COUNT = 50  # few enough not to evict a test's states from the cache
MAX_REQUESTS = 50_000


class BackgroundLoad:
    def __init__(self):
        self.use_long_timeout = True  # if False, use the SDK's default timeout, which a replica's startup may exceed
        self.answers = []  # (state, probability) pairs
        self.retry_count = 0
        self._seeds = itertools.count()
        self._stopped = False
        self._pool = ThreadPoolExecutor(CLIENT_COUNT)

    def __enter__(self):
        self._client_futures = [self._pool.submit(self._run_client) for _ in range(CLIENT_COUNT)]
        return self

    def __exit__(self, *_):
        self._stopped = True
        self._pool.shutdown()
        for future in self._client_futures:
            future.result()

    def run_until(self, condition):
        def check_condition():
            assert not any(future.done() for future in self._client_futures), "a client thread has exited"
            return condition()

        wait_until(check_condition, 600)

    def wait_for_more_answers(self):
        target_count = len(self.answers) + 4 * CLIENT_COUNT
        self.run_until(lambda: len(self.answers) >= target_count)

    def _run_client(self):
        http_client = httpx2.Client(event_hooks={"request": [self._count_retry]}, trust_env=False)
        with typesafe.TypeSafeClient(api_key=API_KEY, base_url=URL, http_client=http_client) as client:
            while not self._stopped and (seed := next(self._seeds)) < MAX_REQUESTS:
                state = generate_text(seed % STATE_COUNT, 10)
                result = client.system_one(state, NOUL, timeout=300 if self.use_long_timeout else DEFAULT_TIMEOUT)
                self.answers.append((state, result.answers["q"].noul))

    def _count_retry(self, request):
        if "x-typesafe-retry-count" in request.headers:
            self.retry_count += 1
