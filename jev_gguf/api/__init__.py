"""The HTTP server. A protocol module only converts a body to a `Request`, and a `Decision` to a response."""
