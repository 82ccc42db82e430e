"""A module for each wire format. Each parses a request's body and serializes its reply."""
