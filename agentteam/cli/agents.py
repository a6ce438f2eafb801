"""`agentteam agents`."""

import json

from agentteam.cli.flags import Json


def agents(as_json: Json = False) -> None:
    """List the agents, with the records that the broker draws on."""
    from agentteam import config
    from agentteam.store import Store
    from agentteam.views import tracks
    from agentteam.views.terminal import console

    with Store() as store:
        found = tracks.gather(store, config.load())
    if as_json:
        print(json.dumps(found, indent=1))
    else:
        tracks.show(found, console())
