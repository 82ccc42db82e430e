"""Hosting on Hypercorn, and all repairs to it.

Most repairs follow from one rule: protocol code never suspends. Output is appended to the
connection's `Link` and input to the request's inbox, and whoever must wait for room does so before
changing any state. So a cancellation cannot tear a frame, and a blocked write cannot hide a reset.
"""
