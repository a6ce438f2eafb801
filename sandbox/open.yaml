# Files as in the default profile, and the whole network: any host, this machine's own ports included.
network: open
read: [/etc/resolv.conf, /etc/nsswitch.conf, /etc/gai.conf, /etc/services]
