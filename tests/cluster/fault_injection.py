"""The cluster application with fault injection: a request with the `X-Inject-Fault` header makes the engine fail."""

from unittest import mock

from jev_gguf.cluster import application, replica


class Replica(replica.Replica):
    async def process_request(self, scope, body):
        if b"x-inject-fault" in dict(scope["headers"]):
            self._service.loaded_pipeline.runtime.runner.run = lambda chunks: 1 / 0
        return await super().process_request(scope, body)


def build(args):
    with mock.patch.object(application, "Replica", Replica):
        return application.build(args)
