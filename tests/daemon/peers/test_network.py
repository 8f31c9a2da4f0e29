import pytest

from ckptd.daemon.peers.network import own_address
from ckptd.errors import UsageError
from support.jobs import Job
from support.network import Network
from support.nodes import needs_links


def test_an_interface_gives_its_address():
    assert own_address("lo") == "127.0.0.1"


@pytest.mark.parametrize("name", ["absent", "lo" + "\0" * 14, "\x1b[2J"])
def test_an_unknown_interface_is_refused_with_the_choices(name):
    with pytest.raises(UsageError, match=r"no interface '.*CKPTD_INTERFACE to one of .*\blo\b") as caught:
        own_address(name)
    assert str(caught.value).isprintable()


def addresses(_, host):
    with pytest.raises(UsageError, match="cannot tell by which network"):
        own_address(None)
    host.run("ip", "route add default dev eth0 metric 9", "route add default dev eth1 metric 1")
    found = [own_address(None), own_address("eth0")]
    host.run("ip", "address flush dev eth0", "address add fd00::5/64 dev eth0 nodad")
    return [*found, own_address("eth0")]


@needs_links
def test_a_host_whose_name_is_loopback_uses_its_default_route():
    with Network(2) as network, Job(addresses, None, host := network.add("localhost"), places=[host.enter]) as job:
        assert job.results() == [[host.address(1), host.address(0), "fd00::5"]]
