"""Addresses, TLS, stopping, and clients that are not our own."""

import os
import re
import resource
import socket
import stat

import pytest
import trio

from tests.support import sockets
from tests.support.hosts import Probe, answers, count_resources, happens, hosted
from tests.support.http1 import open_http1
from tests.support.http2 import open_http2
from tests.support.sockets import Aborted
from tests.support.tls import issue_certificate
from triolet.server.transport.listener import ListenError, bind

both_protocols = pytest.mark.parametrize("open_client", [open_http1, open_http2])


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return issue_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def uds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the full path may be too long for a socket
    return "triolet.sock"


@pytest.mark.parametrize(
    ("open_client", "offered", "chosen"),
    [
        (open_http2, ["http/1.1", "h2"], "h2"),
        (open_http1, ["http/1.1"], "http/1.1"),
        (open_http1, [], None),
    ],
)
async def test_tls_with_alpn(certificate, open_client, offered, chosen):
    probe, body = Probe(), b"x" * 300_000
    async with hosted(probe, listen=certificate.options) as server:
        assert server.address.url.startswith("https://127.0.0.1:")
        async with open_client(server.address, tls=certificate.client(*offered)) as client:
            assert client.stream.selected_alpn_protocol() == chosen
            assert await (await client.request("POST", "/echo", body)).read() == body
            await (await client.request("GET", "/hold")).receive()
        assert await happens(lambda: not probe.running)


async def test_pipelining_under_tls(certificate):
    async with (
        hosted(Probe(), listen=certificate.options) as server,
        await sockets.connect(server.address, tls=certificate.client()) as stream,
    ):
        request = b"GET /a HTTP/1.1\r\nhost: x\r\n%s\r\n"
        await stream.send_all(request % b"" * 9 + request % b"connection: close\r\n")
        assert (await sockets.read_to_end(stream)).count(b"HTTP/1.1 200") == 10


@pytest.mark.parametrize("data", [b"", b"\x16\x03\x01", b"GET / HTTP/1.1\r\n\r\n"])
async def test_a_handshake_that_fails_or_never_ends_is_dropped(certificate, data, caplog):
    async with (
        hosted(Probe(), listen=certificate.options, stall_timeout=0.1) as server,
        await sockets.connect(server.address) as stream,
    ):
        await stream.send_all(data)
        assert b"HTTP" not in await sockets.read_to_end(stream)
    assert not caplog.records


def test_unusable_certificates_are_named(certificate):
    for certfile, keyfile, cause in [
        ("absent.pem", certificate.keyfile, "absent.pem.*No such file"),
        (certificate.authority, certificate.keyfile, "ca.pem.*mismatch"),
        (None, certificate.keyfile, "without a certificate"),
    ]:
        with (
            pytest.raises(ListenError, match=cause),
            bind(ssl_certfile=certfile, ssl_keyfile=keyfile),
        ):
            pass


@both_protocols
async def test_unix_socket(uds, open_client):
    probe = Probe()
    async with hosted(probe, listen={"uds": uds}) as server:
        async with open_client(server.address) as client:
            await (await client.request("GET", "/hold")).receive()
        assert await happens(lambda: not probe.running)
    assert not await trio.Path(uds).exists()


def test_only_a_stale_unix_socket_is_replaced(uds):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(uds)
    with bind(uds=uds):
        with pytest.raises(ListenError, match="in use"), bind(uds=uds):
            pass
        assert stat.S_ISSOCK(os.stat(uds).st_mode)
    with open(uds, "w"), pytest.raises(ListenError, match="in use"), bind(uds=uds):
        pass
    assert stat.S_ISREG(os.stat(uds).st_mode)


def test_a_port_is_reserved_but_refuses_connections_until_it_is_hosted():
    with bind() as listener:
        port = listener.address.port
        with pytest.raises(ListenError, match=f"127.0.0.1:{port}.*in use"), bind(port=port):
            pass
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))


async def test_a_restart_can_take_the_same_port():
    port = 0
    for _ in range(2):
        async with hosted(Probe(), listen={"port": port}) as server:
            port = server.address.port
            async with await sockets.connect(server.address) as stream:
                # The server closes first, and so is left in TIME_WAIT.
                await stream.send_all(b"GET / HTTP/1.0\r\n\r\n")
                assert b" 200 " in await sockets.read_to_end(stream)


@both_protocols
async def test_stopping_lets_responses_finish_and_closes_idle_connections(open_client):
    probe = Probe()
    async with (
        hosted(probe, grace=60) as server,
        open_client(server.address) as busy,
        open_http1(server.address) as idle,
    ):
        assert await answers(idle)
        call = await busy.request("GET", "/hold")
        assert await call.receive() == b"first"
        server.stop.set()
        assert await sockets.read_to_end(idle.stream) == b""
        with pytest.raises(ConnectionRefusedError):
            await sockets.connect(server.address)
        probe.release.set()
        assert await call.read() == b"last"
        with trio.fail_after(30):
            await server.stopped.wait()


@both_protocols
async def test_stopping_cuts_off_what_outlasts_the_grace(open_client):
    async with hosted(Probe(), grace=0.05) as server, open_client(server.address) as client:
        call = await client.request("GET", "/hold")
        await call.receive()
        server.stop.set()
        with pytest.raises(Aborted):
            await call.read()
        await server.stopped.wait()


async def test_running_out_of_descriptors_delays_new_connections_only(caplog):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    async with hosted(Probe()) as server, open_http1(server.address) as established:
        assert await answers(established)
        with trio.socket.socket() as late:
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            try:
                await late.connect((server.address.host, server.address.port))
                await late.send(b"GET / HTTP/1.0\r\n\r\n")
                assert await happens(lambda: caplog.records)
                assert await answers(established)
                await trio.sleep(0.2)  # several more tries, which must not flood the log
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            assert (await late.recv(100)).startswith(b"HTTP/1.1 200")
    assert caplog.messages == ["New connections are waiting: Too many open files"]


async def run(*command, stdin=b""):
    done = await trio.run_process(command, stdin=stdin, capture_stdout=True)
    return done.stdout.decode()


@pytest.mark.parametrize(
    ("flag", "tls", "version"),
    [
        ("--http1.1", False, "1.1"),
        ("--http2", False, "2"),  # by Upgrade
        ("--http2-prior-knowledge", False, "2"),
        ("--http2", True, "2"),
    ],
)
async def test_curl(certificate, flag, tls, version):
    curl = ["curl", "-sS", "--noproxy", "*", flag, "--cacert", certificate.authority]
    curl += ["-w", " %{http_code} %{http_version}"]
    async with hosted(Probe(), listen=certificate.options if tls else {}) as server:
        url = server.address.url
        assert await run(*curl, f"{url}/a") == f"/a 200 {version}"
        upload = [*curl, "--data-binary", "@-"]
        body = b"x" * 3_000_000
        assert (await run(*upload, f"{url}/echo", stdin=body)).startswith(f"{body.decode()} 200")
        assert (await run(*upload, f"{url}/refuse", stdin=body)).startswith("too large 413")


async def test_h2load_on_one_connection():
    """`make soak` raises the count to 100,000."""
    count = int(os.environ.get("TRIOLET_SOAK_REQUESTS", 10_000))
    probe = Probe()
    async with hosted(probe) as server:
        before = count_resources()
        report = await run("h2load", f"-n{count}", "-c1", "-m256", server.address.url)
        print(report)
        assert re.search(rf"{count} succeeded, 0 failed", report)
        assert probe.started == count
        assert await happens(lambda: count_resources() == before)
