"""`agentteam agents`."""

import json

from agentteam.cli.flags import Json


def agents(as_json: Json = False) -> None:
    """List the agents, with their past scores and costs.

    $ agentteam agents
    """
    from agentteam import config
    from agentteam.store import Store
    from agentteam.views import agent_stats
    from agentteam.views.terminal import console

    with Store(only_reading=True) as store:
        found = agent_stats.gather(store, config.load())
    if as_json:
        print(json.dumps(found, indent=1))
    else:
        agent_stats.show(found, console())
