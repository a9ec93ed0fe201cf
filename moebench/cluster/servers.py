"""Keeps the hosts whose servers are installed alike."""

from functools import partial

from moebench.cluster.agent import GpuAgent
from moebench.cluster.file_sync import SharedDisk
from moebench.cluster.pool import AgentPool
from moebench.scenario.case import Case

Servers = dict[str, dict[str, str]]  # the facts of each server's installation


def leave_out_unlike_servers(pool: AgentPool, disk: SharedDisk, cases: list[Case]) -> None:
    """What stays is the commonest installation among the hosts that have the most of the servers."""
    by_host: dict[str, Servers] = {}
    while unasked := [gpu for gpu in pool.one_for_each_host() if gpu.host not in by_host]:  # a GPU may get lost
        answers = pool.each({gpu: partial(_survey, disk.cases(gpu, cases)) for gpu in unasked})
        by_host |= {gpu.host: servers for gpu, servers in answers.items()}
    every = [by_host[gpu.host] for gpu in pool.gpus]
    chosen = max(every, key=lambda servers: (sum(map(bool, servers.values())), every.count(servers)))
    for gpu in [gpu for gpu in pool.gpus if by_host[gpu.host] != chosen]:
        pool.leave_out(gpu, _difference(by_host[gpu.host], chosen))


def _survey(cases: list[Case], agent: GpuAgent) -> Servers:
    from moebench.runner.serving.installation import survey_servers  # the HTTP client is slow to import

    return survey_servers(agent.executor.sides, agent.executor.servers.plans(cases))


def _difference(servers: Servers, chosen: Servers) -> str:
    server = next(name for name in chosen | servers if servers.get(name) != chosen.get(name))
    here, usual = servers.get(server, {}), chosen.get(server, {})
    if not here:
        return f"its node lacks {server}"
    keys = [key for key in usual | here if here.get(key) != usual.get(key)]
    found = ", ".join(f"{key} {here.get(key, 'none')} against {usual.get(key, 'none')}" for key in keys[:3])
    return f"{server} is installed differently there ({found}{', and more' * (len(keys) > 3)})"
