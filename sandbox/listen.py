"""Open ports inside a private network, and hand them over stdin to the proxy outside.

No process stays behind to relay traffic.

Usage: listen.py ADDRESS:PORT...
"""

import _socket as socket  # `socket` would double the start-up time
import sys

for endpoint in sys.argv[1:]:
    address, _, port = endpoint.rpartition(":")
    listener = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    listener.bind((address, int(port)))
    listener.listen(128)
    descriptor = listener.fileno().to_bytes(4, sys.byteorder)
    control = socket.socket(fileno=0)
    control.sendmsg([b"+"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptor)])
    control.detach()
