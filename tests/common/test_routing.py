from jev_gguf.common.routing import Router, Upstream, compute_routing_keys
from tests.helpers import generate_text


def make_keys(state, uploads=None, **fields):
    return compute_routing_keys({"state": state, **fields}, uploads or {})


def test_router_round_robins_new_states_and_keeps_affinity_for_seen_states():
    router, upstreams = Router(), [Upstream(1), Upstream(2)]
    first_selections = [router.select_upstream(upstreams, make_keys(state)) for state in "abcd"]
    assert first_selections == upstreams * 2
    repeated_selections = [
        router.select_upstream(upstreams, make_keys(state, questions={"new": 1})) for state in "dbca"
    ]
    assert repeated_selections == [first_selections[index] for index in (3, 1, 2, 0)]


def test_router_keeps_growing_log_on_same_upstream_unless_image_differs():
    router, upstreams, log = Router(), [Upstream(1), Upstream(2)], generate_text(0, 200)
    selected = router.select_upstream(upstreams, make_keys(log))
    assert router.select_upstream(upstreams, make_keys(log + " and a line")) is selected
    assert router.select_upstream(upstreams, make_keys(log, images=["another"])) is not selected


def test_routing_keys_use_rerank_query_and_ignore_documents():
    def make_request_keys(query, document):
        return compute_routing_keys({"query": query, "documents": [document]}, {})

    assert make_request_keys("late", "a") == make_request_keys("late", "b") != make_request_keys("lost", "b")


def test_routing_keys_ignore_random_sdk_asset_keys():
    def make_request_keys(key, image):
        return make_keys(f"See <image:{key}>", {key: image}, assets={f"<image:{key}>": {"part": key}})

    assert (
        make_request_keys("a" * 32, b"cat")
        == make_request_keys("b" * 32, b"cat")
        != make_request_keys("b" * 32, b"dog")
    )


def test_router_skips_busy_upstream():
    router, upstreams = Router(), [Upstream(1), Upstream(2)]
    for state, (cached_load, other_load), keeps_affinity in [
        ("a", (1, 0), False),
        ("b", (4, 3), True),
        ("c", (7, 3), False),
    ]:
        router.select_upstream(upstreams[:1], make_keys(state))
        upstreams[0].in_flight, upstreams[1].in_flight = cached_load, other_load
        assert (router.select_upstream(upstreams, make_keys(state)) is upstreams[0]) == keeps_affinity


def test_router_sends_more_requests_to_faster_upstream():
    router, slow, fast = Router(), Upstream(1), Upstream(2)
    selections = []
    for tick in range(300):
        while slow.in_flight + fast.in_flight < 8:
            selections.append(router.select_upstream([slow, fast], make_keys(len(selections) % 20)))
            selections[-1].in_flight += 1
        fast.in_flight -= 1
        slow.in_flight -= tick % 3 == 0
    assert selections.count(fast) > 2.5 * selections.count(slow)
