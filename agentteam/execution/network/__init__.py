"""A step's ways to the network: the proxy for allowed hosts, and the gateway that holds the key."""
