"""Two hosts on one machine: network namespaces joined by a link that a test can cut."""

import contextlib
import secrets
import subprocess

import attrs
import pytest


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@attrs.frozen
class Host:
    namespace: str
    address: str

    def running(self, *command):
        return "ip", "netns", "exec", self.namespace, *command

    def unplug(self):
        _ip("-n", self.namespace, "link", "set", "wire", "down")


@contextlib.contextmanager
def two_hosts():
    hosts = [Host(f"triolet-{secrets.token_hex(4)}", f"10.9.9.{n}") for n in (1, 2)]
    with contextlib.ExitStack() as stack:
        try:
            for host in hosts:
                _ip("netns", "add", host.namespace)
                stack.callback(_ip, "netns", "delete", host.namespace)
            near, far = (("wire", "netns", host.namespace) for host in hosts)
            _ip("link", "add", *near, "type", "veth", "peer", "name", *far)
        except (FileNotFoundError, subprocess.CalledProcessError):
            pytest.skip("network namespaces need iproute2 and root")
        for host in hosts:
            _ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                _ip("-n", host.namespace, "link", "set", link, "up")
        yield hosts
