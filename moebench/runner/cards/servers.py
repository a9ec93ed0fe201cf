"""Keeps the hosts whose servers are installed alike."""

from functools import partial

from moebench.runner.cards.pool import Pool
from moebench.runner.cards.shipment import SharedDisk
from moebench.runner.cards.station import Station
from moebench.scenario.plan import Planned

Servers = dict[str, dict[str, str]]  # the facts of each server's installation


def leave_out_unlike_servers(pool: Pool, disk: SharedDisk, cases: list[Planned]) -> None:
    """What stays is the commonest installation among the hosts that have the most of the servers."""
    by_host: dict[str, Servers] = {}
    while unasked := [card for card in pool.one_for_each_host() if card.host not in by_host]:  # a card may get lost
        answers = pool.each({card: partial(_survey, disk.cases(card, cases)) for card in unasked})
        by_host |= {card.host: servers for card, servers in answers.items()}
    every = [by_host[card.host] for card in pool.cards]
    chosen = max(every, key=lambda servers: (sum(map(bool, servers.values())), every.count(servers)))
    for card in [card for card in pool.cards if by_host[card.host] != chosen]:
        pool.leave_out(card, _difference(by_host[card.host], chosen))


def _survey(cases: list[Planned], station: Station) -> Servers:
    from moebench.runner.installation import survey_servers  # the HTTP client is slow to import

    return survey_servers(station.bench.sides, station.bench.jobs(cases))


def _difference(servers: Servers, chosen: Servers) -> str:
    server = next(name for name in chosen | servers if servers.get(name) != chosen.get(name))
    here, usual = servers.get(server, {}), chosen.get(server, {})
    if not here:
        return f"its node lacks {server}"
    keys = [key for key in usual | here if here.get(key) != usual.get(key)]
    found = ", ".join(f"{key} {here.get(key, 'none')} against {usual.get(key, 'none')}" for key in keys[:3])
    return f"{server} is installed differently there ({found}{', and more' * (len(keys) > 3)})"
