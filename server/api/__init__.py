"""The HTTP API: routes, access, bodies, replies, metrics and the request log."""
