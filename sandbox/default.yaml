# What every step may reach besides its own two folders. Paths that don't exist are skipped.
network: closed
path: [/opt/homebrew/bin, /usr/local/bin, /usr/bin, /bin, /usr/sbin, /sbin, /run/current-system/sw/bin]
read:
  # Programs and libraries
  - /usr
  - /bin
  - /sbin
  - /lib*
  - /nix/store
  - /run/current-system/sw
  - /opt/homebrew/bin
  - /opt/homebrew/lib
  - /opt/homebrew/opt
  - /opt/homebrew/share
  - /opt/homebrew/Cellar
  # The parts of /etc that they need. The rest of it can hold passwords and other people's settings.
  - /etc/alternatives
  - /etc/ld.so.cache
  - /etc/ld-musl-*
  - /etc/passwd
  - /etc/group
  - /etc/hosts
  - /etc/localtime
  - /etc/os-release
  - /etc/mime.types
  - /etc/fonts
  - /etc/java*
  - /etc/R
  - /etc/ssl/certs
  - /etc/ssl/cert.pem
  - /etc/ssl/openssl.cnf
  - /etc/ca-certificates/extracted
  - /etc/crypto-policies
  - /etc/pki/ca-trust
  - /etc/pki/tls/certs
  - /etc/pki/tls/cert.pem
  - /etc/pki/tls/openssl.cnf
