"""Payloads at rest: encryption, users' codecs and the payload store."""
