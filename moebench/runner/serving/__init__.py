"""Serving cases as sessions of the loop. A session is one launch of a server."""
