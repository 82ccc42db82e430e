"""Serving under a prefix, whether or not the proxy in front takes it off."""

from collections.abc import Callable
from typing import Any

LACKS_SLASH = "triolet.lacks_slash"  # in a scope whose path was the bare prefix


def under_root_path(
    scope: dict[str, Any], root_path: str, is_route: Callable[[str], bool]
) -> dict[str, Any]:
    """The scope as Quart wants it: with a path that starts with its root path.

    A host that mounts the application states a root path of its own, which `root_path` replaces.
    """
    mount, path = scope.get("root_path", "").rstrip("/"), scope["path"]
    if not (root_path or mount) or not path.startswith("/"):
        return scope
    for prefix in filter(None, dict.fromkeys((mount, root_path))):
        if path == prefix or path.startswith(f"{prefix}/"):
            # Under the prefix /v1, a proxy that takes it off still sends /v1/models.
            rest = path.removeprefix(prefix)
            if (rest and is_route(rest)) or not is_route(path):
                path = rest
    prefix = root_path or mount
    return scope | {"root_path": prefix, "path": prefix + (path or "/"), LACKS_SLASH: not path}
