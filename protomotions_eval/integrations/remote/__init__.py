"""The wire formats, clients and request handlers of served policies."""
