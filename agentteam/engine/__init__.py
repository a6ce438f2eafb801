"""One trial: phases, dealing, inbox, tally, broker. It knows no vendor, persona or method by name."""
