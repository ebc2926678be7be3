"""Discovery of an address that answers nothing, as over a cut link."""

import asyncio
import socket

from shardline_proto.link import Address, Credentials
from shardline_router.replicas import discovery


def test_a_silent_address_delays_only_one_round_and_is_told_from_one_that_refuses(monkeypatch):
    async def run(listener):
        address = Address(*listener.getsockname())
        finder = discovery.Discovery([address], Credentials(), "id", str, print, bool)
        monkeypatch.setattr(discovery, "_PROBE_SECONDS", 0.1)
        await finder.look()
        monkeypatch.setattr(discovery, "_PROBE_SECONDS", 3600)  # A round that probed would hang.
        await finder.look()
        assert finder.is_cut_off and "does not answer" in finder.problems[0].reason

        listener.close()
        await finder.wake.wait()
        await finder.look()
        assert not finder.is_cut_off and "does not answer" in finder.problems[0].reason
        await finder.close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(asyncio.wait_for(run(listener), 60))
