"""Route-independent HTTP code: request bodies, admission control, middleware, server lifecycle and forwarding."""
