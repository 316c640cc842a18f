import threading
from functools import partial

import numpy as np

from jev_gguf.engine.encoder_queue import EncoderQueue
from jev_gguf.engine.fairness import Priority


def record_encode_order(requests, canceled=()):
    """Return the encoding order. `requests` maps a name to its images, which all arrive while the encoder is busy."""
    queue, start_event, order = EncoderQueue(0), threading.Event(), []

    def encode_image(image):
        start_event.wait()
        order.append(image)
        return np.zeros((1, 1), np.float32)

    futures = [queue.submit(b"busy", partial(encode_image, "busy"), 0, Priority(-1, 0))]
    for request_id, (name, images) in enumerate(requests.items()):
        priority = Priority(request_id, 0)
        request_futures = [queue.submit(image.encode(), partial(encode_image, image), 10, priority) for image in images]
        futures += [future for future in request_futures if not (name in canceled and future.cancel())]
    start_event.set()
    for future in futures:
        future.result(60)
    queue.close()
    return "".join(order[1:])


def test_encoder_queue_prefers_shortest_request():
    assert record_encode_order({"many": "abcde", "one": "x", "two": "yz"}) == "xyzabcde"


def test_encoder_queue_serves_starved_request():
    assert record_encode_order({"two": "ab", **{name: name for name in "stuvwxyz"}}).index("a") == 3


def test_encoder_queue_deduplicates_images_and_drops_canceled_ones():
    assert record_encode_order({"first": "abc", "second": "bd", "third": "d"}, canceled=["first"]) == "db"


def test_encoder_queue_encodes_distinct_images_concurrently_with_two_threads():
    queue, both_running, started = EncoderQueue(0, num_threads=2), threading.Barrier(2), []

    def encode_image(image):
        started.append(image)
        both_running.wait(60)
        return np.zeros((1, 1), np.float32)

    futures = [queue.submit(name.encode(), partial(encode_image, name), 10, Priority(0, 0)) for name in "aab"]
    for future in futures:
        future.result(120)
    queue.close()
    assert sorted(started) == ["a", "b"]
