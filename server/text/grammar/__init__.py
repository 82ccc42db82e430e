"""Structured output. A client's grammar reaches llguidance only in child processes.

A thread can neither be cancelled nor survive a crash, and a process can do both. There are three
generations of them. One indexes the vocabulary. It forks one for each grammar, which compiles it
and is the cache of it. That forks one for each request, which computes the request's masks.
The first also forks one that relaxes a request's schemas, before its grammar is written.
"""
