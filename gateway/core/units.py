"""Sizes in bytes, and lengths of time in seconds."""

KIB = 1024
MIB = 1024 * KIB

MINUTE = 60
HOUR = 60 * MINUTE
DAY = 24 * HOUR
